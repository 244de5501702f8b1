from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.base.errors import CaissonError
from caisson_lib.settings.scheduler import SchedulerSettings
from caisson_scheduler.model.worker_lease import (
    LeaseState,
    check_heartbeat,
    overdue,
    seconds_to_lapse,
)
from tests.scheduler.model.test_placement import reporting, worker

SMALL = st.integers(1, 3)
SETTINGS = SchedulerSettings()


@given(st.lists(st.sampled_from(["revoke", "lose", "remove"]) | st.tuples(SMALL, SMALL)))
def test_no_history_renews_a_revoked_incarnation_or_admits_a_removed_certificate(history):
    """A pair is a heartbeat: a certificate's generation and an incarnation."""
    state, revoked, removed = LeaseState(1, 1, False, False, False), set(), set()
    for step in history:
        if isinstance(step, str):
            revoked.add(state.incarnation)
            state = replace(state, lease_revoked=True, lost=state.lost or step == "lose")
            if step == "remove":
                removed.add(state.generation)
                state = replace(state, removed=True)
            continue
        generation, incarnation = step
        with suppress(CaissonError):
            if following := check_heartbeat(state, "a", generation, incarnation):
                assert following not in revoked
                assert check_heartbeat(state, "a", generation, following) == 0
                continue
            assert incarnation not in revoked and generation not in removed
            # Two hosts never hold one name's lease at once.
            assert generation == state.generation or state.lost
            state = LeaseState(generation, incarnation, False, False, False)


def test_a_worker_expires_only_while_another_has_long_been_online():
    silent = replace(reporting(worker("a", online=False), incarnation=1), silent_seconds=121)
    witness = replace(worker("b"), online_seconds=31)
    assert overdue([silent, witness], SETTINGS) == [silent]
    assert overdue([replace(silent, silent_seconds=119), witness], SETTINGS) == []
    for doubtful in ({"online_seconds": 5}, {"silent_seconds": 10}, {"online": False}):
        assert overdue([silent, replace(witness, **doubtful)], SETTINGS) == []
    single_host = replace(worker("local", online=False), silent_seconds=1e6)
    assert overdue([single_host, witness], SETTINGS) == []


@pytest.mark.parametrize("lease", [1, 30, 3600])
def test_a_fence_is_waited_out_for_longer_than_a_lease(lease):
    assert seconds_to_lapse(SchedulerSettings(worker_timeout_seconds=lease)) > lease + 1
