"""Which limits a VMM is sent, and when. The VMM and the agent are played here."""

from unittest.mock import AsyncMock, MagicMock

import pytest

from caisson_lib.settings.vmm import VmmSettings
from caisson_proto.vmm.v1.storage_pb2 import MachineRecord
from caisson_vmm.drivers.base import DriverError
from caisson_vmm.host import layout
from caisson_vmm.machines import throttle
from caisson_vmm.machines.activity import CallActivity
from caisson_vmm.machines.control import RUNNING, RunControl

SETTINGS = VmmSettings(disk_mib_per_second=16, disk_reserve_mib=0)
VOLUME = layout.VOLUMES[0]


@pytest.fixture
def has():
    """Each drive's MiB a second, where zero is no limit."""
    return {}


@pytest.fixture
def control(tmp_path, has):
    async def limit_drives(_, limits):
        has.update({name: each.total.bytes * each.share / 2**20 for name, each in limits.items()})

    async def request(work):
        return await work

    driver = AsyncMock(groups_drives=False, limit_drives=AsyncMock(side_effect=limit_drives))
    record = MachineRecord(state=RUNNING, spec={"shape": {"memory_mib": 256}})
    process = MagicMock(request=request, driver=driver, record=record)
    process.jail.folder = tmp_path
    process.jail.ended.is_set.return_value = False
    control = RunControl(process, AsyncMock(), CallActivity(), SETTINGS)
    control.scan = AsyncMock(return_value=[])
    return control


@pytest.mark.parametrize("fails", [False, True])
async def test_a_guest_is_not_limited_while_it_flushes_for_a_save(control, has, fails):
    during = {}

    async def call(request, _):
        during[request.DESCRIPTOR.name] = has[layout.DISK]

    control.agent.call = call
    await control.throttle.apply()
    before = dict(has)
    try:
        async with control.stopped(leave_paused=False):
            if fails:
                raise OSError("the store is full")
    except OSError:
        assert fails
    assert during["FreezeRequest"] == during["SyncRequest"] == 0
    assert has == before and 15 < has[layout.DISK] <= 16


async def test_limits_that_may_not_have_arrived_are_sent_again(control):
    assert control.throttle.is_outdated()
    await control.throttle.update()
    assert not control.throttle.is_outdated()
    control.process.driver.limit_drives.side_effect = [DriverError(), None]
    with pytest.raises(DriverError):
        await control.throttle.lift()
    await control.throttle.apply()
    assert control.process.driver.limit_drives.call_args.args[1].keys() == set(layout.DRIVES)


async def test_the_limit_follows_the_drive_that_is_busy(control, has, monkeypatch):
    served = dict.fromkeys((layout.DISK, VOLUME), 0)
    monkeypatch.setattr(throttle, "traffic", lambda path: (served[path.name], 0))
    control.process.record.spec.volumes.add()

    async def limits_after(*busy):
        for name in busy:
            served[name] += 1 << 30
        if control.throttle.is_outdated():
            await control.throttle.update()
        assert sum(has[name] for name in layout.WRITABLE) == pytest.approx(16)
        return int(has[layout.DISK]), int(has[VOLUME])

    assert await limits_after() == (7, 7)
    assert await limits_after(VOLUME) == (1, 14)
    assert await limits_after(VOLUME, layout.DISK) == (7, 7)
    assert await limits_after(layout.DISK) == (14, 1)
