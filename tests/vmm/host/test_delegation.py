"""Where VMs' cgroups go."""

import configparser
from pathlib import Path, PurePosixPath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_vmm.host.delegation import (
    CONTROLLERS,
    UNIT_VARIABLE,
    VMS,
    choose_parents,
    parse_membership,
)

UNIT = "caisson.service"
names = st.sampled_from(["system.slice", "a.scope", "user@0.service", "init", "a:b", "x y", "\r"])
parts = st.lists(names, max_size=4)


def on_v2(own, unit):
    (parent,) = choose_parents(parse_membership(f"0::{own}\n"), True, unit)
    return str(parent)


@pytest.mark.parametrize(
    ("own", "unit", "parent"),
    [
        (f"/system.slice/{UNIT}", UNIT, f"system.slice/{UNIT}/caisson"),
        (f"/system.slice/{UNIT}/services", UNIT, f"system.slice/{UNIT}/caisson"),
        # An older unit file, under which VMs in the unit would be killed or block its restart.
        (f"/system.slice/{UNIT}", "", "caisson"),
        ("/user.slice/user-1000.slice/session-4.scope", "", "caisson"),
        ("/kubepods.slice/kubepods-pod1.slice/cri-containerd-1.scope", "", "caisson"),
        ("/", "", "caisson"),
        ("/init", UNIT, "caisson"),
        (f"/../{UNIT}", UNIT, "caisson"),
    ],
)
def test_known_hosts(own, unit, parent):
    assert on_v2(own, unit) == parent


@given(parts, parts)
def test_every_process_of_a_unit_chooses_the_same_cgroup_in_it(above, below):
    own = PurePosixPath("/", *above, UNIT, *below)
    assert on_v2(own, UNIT) == str(PurePosixPath(*above, UNIT, VMS))


@given(parts, st.sampled_from(["", UNIT]))
def test_no_cgroup_is_used_that_was_not_named(own, unit):
    assert on_v2(PurePosixPath("/", *own), unit) == VMS


@given(st.tuples(parts, parts, parts), st.sampled_from(["", UNIT]))
def test_v1_stays_below_the_own_cgroup_of_each_controller(own, unit):
    memory, cpu, pids = ("/" + "/".join(each) for each in own)
    text = f"4:pids:{pids}\n3:cpu,cpuacct:{cpu}\n2:memory:{memory}\n1:name=systemd:/a\n0::/b\n"
    expected = [PurePosixPath(name, *each) for name, each in zip(CONTROLLERS, own, strict=True)]
    assert choose_parents(parse_membership(text), False, unit) == expected


@pytest.mark.parametrize("name", [UNIT, "caisson-vmm.service"])
def test_a_unit_that_takes_the_vms_lets_them_outlive_it(name):
    text = (Path(__file__).parents[3] / "deploy/systemd" / name).read_text()
    unit = configparser.RawConfigParser(strict=False)
    unit.read_string(text)
    assert f"\nEnvironment={UNIT_VARIABLE}=%n\n" in text
    assert unit["Service"]["KillMode"] == "process"
    assert unit["Service"]["ExecStopPost"].endswith(" reset-unit %n")
    assert set(unit["Service"]["Delegate"].split()) == set(CONTROLLERS)
