from datetime import UTC, datetime, timedelta

from hypothesis import given
from hypothesis import strategies as st

from caisson_proto.api.v1 import sandbox_pb2 as pb
from caisson_scheduler.model.states import TABLE, State, Verb
from caisson_scheduler.model.timers import Timers, expiry_action, retimed

NOW = datetime(2030, 1, 1, tzinfo=UTC)
seconds = st.integers(0, 5) | st.integers(0, 2**32 - 1)
timers = st.builds(
    Timers,
    lifetime_seconds=seconds,
    timeout_seconds=seconds,
    retention_seconds=seconds,
    on_timeout=st.sampled_from(pb.TimeoutAction.values()),
)
settled = st.sampled_from([State.RUNNING, State.PAUSED, State.SUSPENDED, State.LOST])


def update(extend_only=False, **values):
    return pb.UpdateSandboxRequest(timers=pb.Timers(**values), extend_only=extend_only)


@given(timers, settled)
def test_what_is_due_is_a_legal_transition(timers, state):
    deadline = timers.deadline(state, NOW)
    if expiry := timers.expiry(state, NOW, deadline):
        verb = expiry_action(state, timers, expiry == deadline).verb
        assert TABLE[state][verb].to is not state


@given(timers, settled)
def test_a_timeout_that_suspends_never_deletes(timers, state):
    timers = timers._replace(lifetime_seconds=0, retention_seconds=0, on_timeout=1)
    if timers.expiry(state, NOW, timers.deadline(state, NOW)):
        assert expiry_action(state, timers, True).verb is Verb.SUSPEND


@given(timers, settled, seconds.filter(bool))
def test_extending_never_brings_the_end_nearer(timers, state, asked):
    before = timers.deadline(state, NOW)
    later = NOW + timedelta(seconds=1)
    changed, after = retimed(timers, before, state, update(True, timeout_seconds=asked), later)
    assert bool(changed.timeout_seconds) == bool(timers.timeout_seconds)
    if before is None or state is State.SUSPENDED:
        assert after == before
    else:
        assert after == max(before, later + timedelta(seconds=asked))


@given(timers, settled)
def test_another_timer_leaves_the_deadline(timers, state):
    assert retimed(timers, NOW, state, update(idle_pause_seconds=1), NOW)[1] == NOW
