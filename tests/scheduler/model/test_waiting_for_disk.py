"""How a sandbox's record follows a VM that waits for disk space."""

from types import SimpleNamespace

import pytest

from caisson_proto.vmm.v1 import machine_pb2 as pb
from caisson_scheduler.model.drift import WAITS_FOR_DISK, VmRecord, repairs
from caisson_scheduler.model.states import State, Verb
from caisson_scheduler.model.timers import Timers
from caisson_scheduler.operations.suspend import Suspend


@pytest.mark.parametrize(
    ("state", "reason", "waits", "verbs"),
    [
        (State.RUNNING, "", True, [Verb.PAUSE]),
        (State.PAUSED, WAITS_FOR_DISK, True, []),
        (State.PAUSED, WAITS_FOR_DISK, False, [Verb.RESUME]),
        (State.PAUSED, "", True, []),
        (State.PAUSED, "", False, []),
    ],
)
def test_only_one_that_was_paused_for_room_is_resumed_for_it(state, reason, waits, verbs):
    # While it waits, neither a caller nor an idle timer moves it.
    timers = Timers(idle_suspend_seconds=int(waits))
    status = pb.MachineStatus(
        machine={"sandbox_id": "a", "epoch": 1},
        state=pb.MACHINE_STATE_PAUSED,
        waits_for_disk=waits,
        awaited=waits,
        idle_seconds=9,
    )
    found = repairs([VmRecord("a", 1, 1, state, False, timers, 9, reason)], [status])
    assert [repair.verb for repair in found] == verbs


@pytest.mark.parametrize(("reason", "wakes"), [(WAITS_FOR_DISK, True), ("", False)])
async def test_one_that_waits_for_room_comes_back_after_a_stop_or_a_drain(reason, wakes):
    sandbox = SimpleNamespace(state=State.PAUSED, state_reason=reason)
    operation = Suspend(wake_after_start=True)
    await operation.prepare(SimpleNamespace(sandbox=sandbox), None)
    assert operation.wake_after_start == wakes
