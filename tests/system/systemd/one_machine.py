"""A user's way from a clone to a machine that keeps its sandboxes through a reboot."""

import json
import re
import shlex
from types import SimpleNamespace

import pyte
import pytest

from tests.support.emulated_host.tree import FIRECRACKER, STORED_IMAGES
from tests.support.installation import as_toml, wait_for
from tests.support.systemd_host.disk import CLONE, STAND_INS
from tests.support.systemd_host.manual import example
from tests.support.systemd_host.shell import PATIENCE, as_user
from tests.support.systemd_host.stand_ins import HOSTS
from tests.support.systemd_host.system import USER
from tests.system.systemd import vms

UNIT = "caisson.service"
SETTINGS = {
    "vmm": {"firecracker_dir": FIRECRACKER},
    # Warm VMs and frequent rounds would take the one processor from what is under test.
    "scheduler": {"pool_size": 0, "reconcile_seconds": 10},
    "netgw": {
        "hosts": dict.fromkeys(HOSTS, "127.0.0.1"),
        "allow_private": ["127.0.0.1/32"],
        "upstream_ca": STAND_INS / "root.pem",
    },
}
QUICKSTART, ENV, *COMMANDS = (
    line
    for line in example("README.md", "deploy/quickstart.sh").splitlines()
    if "tests/run.sh" not in line
)


@pytest.fixture
def caisson(host):
    return lambda arguments: host.run(f"caisson {arguments}")


@pytest.fixture(scope="module")
def kept():
    return SimpleNamespace()


def all_that_stays_on_the_terminal(output):
    screen = pyte.Screen(80, 1000)
    pyte.Stream(screen).feed(output)
    return "\n".join(line.rstrip() for line in screen.display).rstrip()


def test_the_host_is_debian_13_with_cgroup_v2_and_no_network(host):
    assert host.run("cat /etc/debian_version").startswith("13.")
    assert host.run("stat --file-system --format=%T /sys/fs/cgroup") == "cgroup2fs\n"
    assert host.run("ls /sys/class/net") == "lo\n"


def test_the_quickstart_draws_a_chart_under_one_progress_bar(host):
    settings = "".join(f"{name} = {as_toml(table)}\n" for name, table in SETTINGS.items())
    host.write("/var/lib/caisson/caisson.toml", settings)
    output = host.run(as_user(QUICKSTART, terminal=True))
    shown = all_that_stays_on_the_terminal(output)
    print(shown)
    assert "Driver: firecracker" in shown and "revenue" in shown
    assert len(shown.splitlines()) <= 24 and "%" not in shown
    percents = [int(each) for each in re.findall(r"\r\[[# ]{20}\] +(\d+)%", output)]
    assert percents == sorted(percents) and len(set(percents)) > 5
    assert host.run(f"stat -c %U {CLONE}/chart.png; head -c 4 {CLONE}/chart.png | tail -c 3") == (
        f"{USER}\nPNG"
    )
    assert host.run("systemctl is-enabled caisson; systemctl is-active caisson") == (
        "enabled\nactive\n"
    )
    assert host.run("pg_lsclusters --no-header") == ""


def test_the_readmes_commands(host):
    lines = host.run(as_user("\n".join([ENV, *COMMANDS]))).splitlines()
    assert "42" in lines and "Cloning into 'private'..." in lines


def test_the_readmes_program(host):
    # Only now is there a base that keeps these from being collected as garbage.
    host.run(f"cp -rl --update=none -T {STORED_IMAGES} /var/lib/caisson/store")
    program = example("README.md", "from caisson import")
    output = host.run(as_user(f"{ENV}\n.venv/bin/python -c {shlex.quote(program)}"))
    assert output.split() == ["2", "3", "5"]


def test_a_vm_is_inside_the_unit_and_outlives_its_main_process(host, caisson, kept):
    kept.box = vms.start_sandbox(caisson)
    vms.assert_it_is_firecracker_inside(host, kept.box, UNIT)
    before = vms.pid_of(host, kept.box)
    vms.kill_and_await_restart(host, UNIT, vms.unit_property(host, UNIT, "MainPID"))
    vms.assert_it_has_its_memory(caisson, kept.box)
    assert vms.pid_of(host, kept.box) == before


def test_a_running_sandbox_comes_back_from_a_reboot_with_its_memory(host, caisson, kept):
    host.reboot()
    wait_for(lambda: vms.unit_property(host, UNIT, "ActiveState") == "active", UNIT, PATIENCE)

    def state():
        return json.loads(caisson(f"inspect --json {kept.box}"))["state"]

    # Before any command, which would wake it.
    wait_for(lambda: state() == "running", "the sandbox to resume")
    vms.assert_it_has_its_memory(caisson, kept.box)
    vms.assert_it_is_firecracker_inside(host, kept.box, UNIT)
    caisson(f"rm {kept.box}")


def test_down_ends_the_unit_and_leaves_no_cgroup(host, caisson):
    caisson("down")
    assert vms.unit_property(host, UNIT, "ActiveState") == "inactive"
    assert host.run("find /sys/fs/cgroup /run/caisson/ -mindepth 1 -path '*/caisson*/*'") == ""


def test_up_goes_through_the_unit_with_its_options_and_says_why_it_failed(host):
    # The stand-ins have this port.
    status, output = host.attempt("caisson up --detach --port 443")
    assert status == 1 and f"{UNIT} did not start" in output
    assert "Cannot listen on 127.0.0.1:443" in output
    assert vms.unit_property(host, UNIT, "ActiveState") in ("inactive", "failed")


def test_the_trial_passes(host):
    # Its first suspend stores the template, which takes minutes here.
    output = host.run("CAISSON_VMM_BOOT_TIMEOUT_SECONDS=900 caisson doctor --trial")
    print(output)
    assert "firecracker" in output
