from contextlib import suppress
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.home import Home
from caisson_lib.settings import Settings
from caisson_lib.settings.vmm import VmmSettings
from caisson_scheduler.model.shape import Shape
from caisson_scheduler.model.worker import Worker
from caisson_vmm.host.layout import machines_folder
from caisson_vmm.model.resources import capacity_report, limits_for
from caisson_vmm.worker import health as checks


class Step:
    def __init__(self):
        self.error, self.calls = None, 0

    async def __call__(self, *_, **__):
        self.calls += 1
        if self.error:
            raise self.error


class Host:
    def __init__(self, folder, reserve_mib=0):
        settings = Settings(home=Home(folder), vmm={"disk_reserve_mib": reserve_mib})
        machines_folder(settings.home).mkdir(parents=True)
        self.ListNetworks, self.test_vm = Step(), Step()
        self.health = checks.Health(settings, self, self.test_vm)

    def fail(self, reason, times):
        for _ in range(times):
            with suppress(CaissonError), self.health.counting():
                raise CaissonError(reason, "A tenant's words.")

    async def problem(self):
        await self.health.check_netgw()
        await self.health.check_starts()
        return self.health.problem


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


async def test_a_full_disk_is_named_and_needs_no_test_vm(tmp_path, monkeypatch):
    host = Host(tmp_path, reserve_mib=1 << 40)
    host.fail(Reason.DISK_FULL, 5)
    assert "vmm.disk_reserve_mib" in await host.problem()
    monkeypatch.setattr(checks.shutil, "disk_usage", lambda _: SimpleNamespace(free=1 << 61))
    assert not await host.problem()
    assert not host.test_vm.calls


async def test_netgw_and_the_vmm_are_named_until_they_are_there(host):
    host.ListNetworks.error, fetch = CaissonError(Reason.UNAVAILABLE, "It is silent."), Step()
    fetch.error = OSError("no route\nand more")
    await host.health.check_vmm(fetch)
    assert await host.problem() == "It has no VMM: no route. Its netgw does not work: It is silent."
    host.ListNetworks.error = fetch.error = None
    await host.health.check_vmm(fetch)
    assert not await host.problem()


async def test_a_tenants_failures_cost_a_healthy_worker_one_test_vm(host):
    host.fail(Reason.SNAPSHOT_CORRUPT, 5)
    host.fail(Reason.GUEST_FAULT, 1)
    assert not await host.problem() and not host.test_vm.calls
    for _ in range(3):
        host.fail(Reason.TEMPLATE_BUILD_FAILED, 5)
        assert not await host.problem()
    assert host.test_vm.calls == 1


async def test_a_failed_test_vm_is_repeated_until_one_passes(host, monkeypatch):
    monkeypatch.setattr(checks, "_TEST_VM_PAUSE_SECONDS", 0)
    host.test_vm.error = OSError("KVM is gone")
    host.fail(Reason.INTERNAL, 2)
    for _ in range(2):
        assert await host.problem() == "A test VM did not start: KVM is gone."
        host.health.forget_failures()
    host.test_vm.error = None
    assert not await host.problem() and not await host.problem()
    assert host.test_vm.calls == 3


def filled(report, sizes):
    worker, held = Worker(report, True, None, 0, 0, ()), []
    for size in sizes:
        if worker.fits(size):
            worker = worker.holding(size)
            held.append(size)
    return held


@given(
    st.integers(256, 65536),
    st.sampled_from([128, 192, 384]),
    st.lists(st.integers(128, 16384), max_size=4),
)
def test_guests_and_their_vmms_fit_the_host_by_default(host_mib, overhead_mib, first):
    report = capacity_report(VmmSettings(), 2, host_mib, overhead_mib)
    held = filled(report, [Shape(1, memory, 64) for memory in [*first, *[128] * 256]])
    allowed = sum(limits_for(size.to_proto(), overhead_mib).memory_bytes for size in held)
    assert allowed <= host_mib << 20
    assert filled(report, [Shape(1, report.capacity.memory_mib, 64)]) or host_mib < 512


def test_a_memory_setting_is_all_for_guests():
    report = capacity_report(VmmSettings(memory_mib=2048), 2, 1024, 384)
    assert len(filled(report, [Shape(1, 128, 64)] * 20)) == 16
