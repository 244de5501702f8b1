"""Kernels without swap accounting, which a folder of plain files stands for."""

import pytest

from caisson_vmm.host import cgroups, delegation

LIMITS = cgroups.Limits(memory_bytes=1 << 30, cpu_quota_us=100_000, tasks=8)
HEADING = "Filename Type Size Used Priority\n"


@pytest.fixture
def swaps(tmp_path, monkeypatch):
    monkeypatch.setattr(delegation, "ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_SWAPS", tmp_path / "swaps")
    (tmp_path / "swaps").write_text(f"{HEADING}/swap file 1024 0 -2\n")
    return tmp_path / "swaps"


def test_v2_starts_no_vm_while_there_is_swap(tmp_path, swaps):
    vm = tmp_path / "caisson/vm"
    vm.mkdir(parents=True)
    (tmp_path / "cgroup.controllers").touch()
    for parent in (tmp_path, vm.parent):
        (parent / "cgroup.subtree_control").write_text("cpu memory pids\n")
    with pytest.raises(OSError, match="swapoff"):
        cgroups.create_cgroups([vm], LIMITS)
    swaps.write_text(HEADING)
    cgroups.create_cgroups([vm], LIMITS)


def test_v1_needs_only_swappiness(tmp_path, swaps):
    vm = [tmp_path / name / "vm" for name in delegation.CONTROLLERS]
    cgroups.create_cgroups(vm, LIMITS)
    assert (vm[0] / "memory.swappiness").read_text() == "0"
    assert not (vm[0] / "memory.memsw.limit_in_bytes").exists()
