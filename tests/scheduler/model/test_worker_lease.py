from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.base.errors import CaissonError
from caisson_lib.settings.scheduler import SchedulerSettings
from caisson_scheduler.model.worker_lease import Standing, judge, overdue, seconds_to_lapse
from tests.scheduler.model.scheduler.test_placement import reporting, worker

SMALL = st.integers(1, 3)
SETTINGS = SchedulerSettings()


@given(SMALL, SMALL, st.booleans(), st.booleans(), st.booleans(), SMALL, SMALL)
def test_a_condemned_life_never_gets_a_lease(g, life, condemned, lost, removed, beat_g, beat_life):
    held = Standing(g, life, condemned or lost or removed, lost, removed)
    try:
        next_life = judge(held, "a", beat_g, beat_life)
    except CaissonError:
        assert beat_g < g or (beat_g == g and removed) or (beat_g > g and not lost)
        return
    if next_life:
        assert next_life > life and judge(held, "a", beat_g, next_life) == 0
    else:
        assert beat_life >= life + held.condemned
        assert lost if beat_g > g else beat_g == g and not removed


def test_a_worker_is_given_up_only_while_another_has_long_been_heard():
    silent = replace(reporting(worker("a", online=False), life=1), silent_seconds=121)
    witness = replace(worker("b"), online_seconds=31)
    assert overdue([silent, witness], SETTINGS) == [silent]
    assert overdue([replace(silent, silent_seconds=119), witness], SETTINGS) == []
    for doubtful in ({"online_seconds": 5}, {"silent_seconds": 10}, {"online": False}):
        assert overdue([silent, replace(witness, **doubtful)], SETTINGS) == []
    single_machine = replace(worker("local", online=False), silent_seconds=1e6)
    assert overdue([single_machine, witness], SETTINGS) == []


@pytest.mark.parametrize("lease", [1, 30, 3600])
def test_a_fence_is_waited_out_for_longer_than_a_lease(lease):
    assert seconds_to_lapse(SchedulerSettings(worker_timeout_seconds=lease)) > lease + 1
