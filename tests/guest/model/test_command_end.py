from hypothesis import given
from hypothesis import strategies as st

from caisson_guest.model.command_end import (
    JOB_BOUND,
    SLEEP_SECONDS,
    ProcessActivity,
    Spent,
    should_wait,
)


@given(st.builds(ProcessActivity, st.booleans(), st.booleans()), st.integers(0, 2))
def test_no_background_job_holds_a_command_past_its_bound(activity, index):
    spent = Spent(*(most * (at == index) for at, most in enumerate(JOB_BOUND)))
    assert not should_wait(activity, spent, spent, 0)
    assert should_wait(activity, Spent(), Spent(), 0) == (activity.busy or activity.has_filter)
    assert should_wait(activity, Spent(), Spent(), SLEEP_SECONDS) == activity.busy
