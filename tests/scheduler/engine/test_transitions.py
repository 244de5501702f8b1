"""Every verb in every state, through a real scheduler: the VM must end as the table says."""

import pytest

from caisson_lib.base.errors import Reason
from caisson_scheduler.model.records import public_state
from caisson_scheduler.model.states import TABLE, State, Verb
from caisson_scheduler.operations.verbs import VERBS
from tests.scheduler.cluster import refused
from tests.scheduler.stand_ins import LOST, PAUSED, RUNNING

CALLS = {
    Verb.PAUSE: ("PauseSandbox", {}),
    Verb.SUSPEND: ("SuspendSandbox", {}),
    Verb.RESUME: ("ResumeSandbox", {}),
    Verb.COLD_RESUME: ("ResumeSandbox", {"cold": True}),
    Verb.SNAPSHOT: ("CreateSnapshot", {}),
    Verb.FORK: ("ForkSandbox", {}),
    Verb.ROLLBACK: ("RollbackSandbox", {}),
    Verb.RESIZE: ("ResizeSandbox", {"cold": True, "shape": {"cpus": 2}}),
    Verb.UPDATE: ("UpdateSandbox", {}),
    Verb.DELETE: ("DeleteSandbox", {}),
}
VMS = {State.RUNNING: RUNNING, State.PAUSED: PAUSED, State.LOST: LOST}
REFUSALS = {State.DELETED: Reason.SANDBOX_NOT_FOUND, State.LOST: Reason.SANDBOX_LOST}


async def sandbox_in(state, scheduler, worker):
    """Its guest held `old` at its snapshot, and holds `new` now."""
    box = await scheduler.create()
    worker.machines[box.id].contents = "old"
    await scheduler.snapshot(box)
    worker.machines[box.id].contents = "new"
    calls = {State.PAUSED: "Pause", State.SUSPENDED: "Suspend", State.DELETED: "Delete"}
    if state in calls:
        await scheduler.do(calls[state], box)
    elif state is State.LOST:
        worker.machines[box.id].state = LOST
    await scheduler.reaches(box, state)
    return box


@pytest.mark.parametrize("state", [state for state in State if state is not State.STARTING])
async def test_each_verb_leaves_the_vm_and_the_record_as_the_table_says(scheduler, worker, state):
    for verb, (method, fields) in CALLS.items():
        box = await sandbox_in(state, scheduler, worker)
        earlier = await scheduler.kinds(box)
        call = scheduler.call(method, sandbox_id=box.id, **fields)
        if verb in TABLE[state]:
            await call
            after, event, _ = TABLE[state][verb]
        else:
            with refused(REFUSALS.get(state, Reason.WRONG_STATE)):
                await call
            after, event = state, ""

        assert await scheduler.state(box) == after, verb
        assert await scheduler.kinds(box) == earlier + [event] * bool(event), verb
        vm = worker.machines.get(box.id)
        assert (vm and vm.state) == VMS.get(after), verb
        if vm:
            assert vm.contents == ("old" if event == "rolled_back" else "new"), verb


def test_every_state_is_public_and_every_verb_has_a_record():
    assert len({public_state(state) for state in TABLE}) == len(State)
    assert {verb for row in TABLE.values() for verb in row} == set(VERBS) == set(Verb)


def test_a_sandbox_that_exists_can_always_get_back_to_running():
    for state in set(State) - {State.DELETED}:
        assert any(transition.to is State.RUNNING for transition in TABLE[state].values())
