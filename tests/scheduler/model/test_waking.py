import pytest

from caisson_proto.vmm.v1 import machine_pb2 as pb
from caisson_scheduler.model.drift import VmRecord, repairs
from caisson_scheduler.model.states import State, Verb
from caisson_scheduler.model.timers import Timers


@pytest.mark.parametrize(
    ("reported", "manual_wake", "verbs"),
    [
        ({"awaited": True}, False, [Verb.RESUME]),
        ({"awaited": True}, True, []),
        ({"awaited": True, "waits_for_disk": True}, False, []),
        ({}, False, []),
    ],
)
def test_a_waiting_caller_wakes_a_paused_sandbox_that_may_be_woken(reported, manual_wake, verbs):
    record = VmRecord("a", 1, 1, State.PAUSED, False, Timers(manual_wake=manual_wake), 0)
    ref = pb.MachineRef(sandbox_id="a", epoch=1)
    status = pb.MachineStatus(machine=ref, state=pb.MACHINE_STATE_PAUSED, **reported)
    assert [repair.verb for repair in repairs([record], [status])] == verbs
