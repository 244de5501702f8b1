from contextlib import suppress
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.base.errors import CaissonError
from caisson_proto.api.v1 import sandbox_pb2 as pb
from caisson_scheduler.model.lifetimes import Bounds, at_creation, in_update, inherited
from caisson_scheduler.model.states import State
from caisson_scheduler.model.timers import Timers, retimed

BORN = datetime(2030, 1, 1, tzinfo=UTC)
seconds = st.integers(0, 20)
asked = st.builds(
    pb.Timers, lifetime_seconds=st.none() | seconds, timeout_seconds=st.none() | seconds
)


@given(st.lists(st.builds(Bounds, seconds, seconds), max_size=5))
def test_no_scope_lifts_the_longest_lifetime_of_one_above(lineage):
    set_ones = [each.longest for each in lineage if each.longest]
    assert inherited(lineage).longest == min(set_ones, default=0)


@given(seconds, asked, seconds, st.integers(1, 20), st.lists(st.tuples(seconds, asked)))
def test_no_calls_make_a_sandbox_outlast_the_longest(parents, first, default, longest, updates):
    bounds, now = Bounds(default, longest), BORN
    try:
        timers = at_creation(Timers(lifetime_seconds=parents), first, bounds)
    except CaissonError:
        timers = at_creation(Timers(lifetime_seconds=parents), pb.Timers(), bounds)
    box = SimpleNamespace(create_time=BORN, end_time=timers.end(BORN))
    for later, change in [*updates, (0, pb.Timers())]:
        assert box.end_time <= BORN + timedelta(seconds=longest)
        now += timedelta(seconds=later)
        with suppress(CaissonError):
            lifetime = in_update(box, pb.UpdateSandboxRequest(timers=change), bounds, now)
            if lifetime is not None:
                box.end_time = Timers(lifetime_seconds=lifetime).end(now)


@given(asked, seconds)
def test_a_default_overrides_nothing_that_a_caller_chose(asked, default):
    chose = asked.HasField("lifetime_seconds") or asked.timeout_seconds
    expected = asked.lifetime_seconds if chose else default
    assert at_creation(Timers(), asked, Bounds(default)).lifetime_seconds == expected


def test_a_lost_sandbox_gets_its_whole_timeout_when_that_is_made_to_delete():
    timers, now = Timers(timeout_seconds=60, on_timeout=1), BORN + timedelta(days=1)
    update = pb.UpdateSandboxRequest(timers=pb.Timers(on_timeout=0))
    assert retimed(timers, BORN, State.LOST, update, now)[1] == now + timedelta(seconds=60)
