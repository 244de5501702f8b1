"""What a checkpoint learns from a guest, whose agent is played here."""

from unittest.mock import AsyncMock, MagicMock

import pytest

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.settings.vmm import VmmSettings
from caisson_proto.api.v1.sandbox_pb2 import Shape
from caisson_proto.guest.v1.agent_pb2 import ReadCpuTimeResponse
from caisson_vmm.machines.activity import CallActivity
from caisson_vmm.machines.control import RunControl
from caisson_vmm.machines.monitor import GuestMonitor

SILENCE = CaissonError(Reason.GUEST_FAULT, "It has not answered.")


@pytest.fixture
def control(tmp_path):
    process = MagicMock(request=AsyncMock())
    process.jail.folder, process.record.spec.shape = tmp_path, Shape(memory_mib=256)
    process.jail.ended.is_set.return_value = False
    return RunControl(process, AsyncMock(), CallActivity(), VmmSettings(disk_reserve_mib=0))


async def test_a_guest_is_unchanged_only_if_no_command_is_known_to_have_run(control):
    monitor = GuestMonitor(control)

    async def changes(*readings):
        found = []
        for reading in readings:
            control.activity.may_have_changed, control.paused = False, reading == "paused"
            answered = isinstance(reading, int)
            control.agent.call.side_effect = [
                ReadCpuTimeResponse(commands_microseconds=reading) if answered else SILENCE
            ]
            await monitor.check_for_work()
            found.append(control.activity.may_have_changed)
        return found

    assert await changes(7, 7, 8, 8) == [True, False, True, False]
    assert await changes("silent", "silent", 8) == [True, True, True]
    # Commands may have run between the last reading and the pause.
    assert await changes("paused", "paused") == [True, False]


@pytest.mark.parametrize(
    ("freeze", "afterwards", "unanswered"),
    [(None, None, False), (SILENCE, None, False), (None, SILENCE, True), (SILENCE, SILENCE, True)],
)
async def test_a_slow_sync_is_told_from_a_hung_guest(control, freeze, afterwards, unanswered):
    control.agent.call.side_effect = [freeze, SILENCE, afterwards]
    async with control.stopped(leave_paused=False):
        assert (control.flushed, control.unanswered) == (False, unanswered)
