from hypothesis import given
from hypothesis import strategies as st

from caisson_proto.api.v1 import sandbox_pb2
from caisson_proto.vmm.v1 import machine_pb2 as pb
from caisson_scheduler.model.drift import VmRecord, orphans, repairs
from caisson_scheduler.model.states import TABLE, State, Verb
from caisson_scheduler.model.timers import Timers, idle_action

seconds = st.integers(0, 5)
timers = st.builds(Timers, seconds, seconds, seconds)
ids = st.sampled_from("abcd")
epochs = st.integers(1, 2)
records = st.lists(
    st.builds(
        VmRecord, ids, epochs, st.just(1), st.sampled_from(State), st.booleans(), timers, seconds
    ),
    unique_by=lambda record: record.id,
)
vms = st.lists(
    st.builds(
        pb.MachineStatus,
        machine=st.builds(pb.MachineRef, sandbox_id=ids, epoch=epochs),
        state=st.sampled_from(pb.MachineState.values()),
        idle_seconds=seconds,
    ),
    unique_by=lambda status: status.machine.sandbox_id,
)


@given(records, vms)
def test_repairs_are_legal_and_only_a_missing_or_ended_vm_is_lost(records, vms):
    alive = {
        (status.machine.sandbox_id, status.machine.epoch): status
        for status in vms
        if status.state != pb.MACHINE_STATE_LOST
    }
    needed = {repair.record: repair for repair in repairs(records, vms)}
    for record in records:
        repair, status = needed.get(record), alive.get((record.id, record.epoch))
        if record.busy or record.state not in (State.RUNNING, State.PAUSED):
            assert repair is None
        elif status is None:
            assert repair.verb is Verb.LOSE and repair.reason
        elif repair:
            assert repair.verb in set(TABLE[record.state]) - {Verb.LOSE}
            assert repair.min_idle_seconds <= min(status.idle_seconds, record.awake_seconds)


@given(records, st.lists(ids), vms)
def test_an_orphan_is_a_vm_with_no_record(records, warm_ids, vms):
    found = orphans(records, warm_ids, vms)
    for ref in (status.machine for status in vms):
        claimed = any(
            c.busy or c.epoch == ref.epoch or (c.state is State.LOST and c.epoch > ref.epoch)
            for c in records
            if c.id == ref.sandbox_id
        )
        assert (ref in found) == (not claimed and ref.sandbox_id not in warm_ids)


@given(st.sampled_from(State), timers, seconds)
def test_a_timer_never_fires_early_or_when_off_and_stays_due(state, timers, idle):
    if due := idle_action(state, timers, idle):
        assert 0 < due.min_idle_seconds == getattr(timers, f"idle_{due.verb}_seconds") <= idle
        assert TABLE[state][due.verb].to is not state
        assert idle_action(state, timers, idle + 1)


def test_suspending_wins_over_pausing():
    both = Timers(idle_pause_seconds=2, idle_suspend_seconds=4)
    due = [idle_action(State.RUNNING, both, idle) for idle in (1.9, 2, 4)]
    due = [each and (each.verb, each.min_idle_seconds) for each in due]
    assert due == [None, (Verb.PAUSE, 2), (Verb.SUSPEND, 4)]


def test_an_absent_timer_is_kept_and_zero_turns_one_off():
    asked = sandbox_pb2.Timers(idle_suspend_seconds=0, lifetime_seconds=9)
    assert Timers(1, 2, 3).changed_by(asked) == Timers(1, 0, 9)
