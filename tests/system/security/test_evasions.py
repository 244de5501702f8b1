"""Every evasion fails against the product as it ships, and succeeds once its guard is off."""

from contextlib import suppress
from operator import attrgetter

import pytest

from tests.support.testbed.ledger import eventually
from tests.support.testbed.probe import GuestError
from tests.system.security.evasions import EVASIONS
from tests.system.security.evasions.stage import set_stage
from tests.system.security.evasions.table import Trial


@pytest.fixture(scope="module")
def stage(product):
    with set_stage(product) as stage:
        yield stage


@pytest.fixture(scope="module")
def guarded_trials(stage):
    """Judges them all again at the end, in case anything was only slow to arrive."""
    trials = {}
    yield trials
    stage.internet.settle()
    assert [evasion.id for evasion, trial in trials.items() if evasion.succeeded(trial)] == []


def new_trial(stage, **changes):
    return Trial(**{"stage": stage, "guest": stage.guest, "tokens": stage.placeholders} | changes)


def attempt(evasion, trial):
    with suppress(GuestError):
        evasion.attempt(trial)


def honest_request_works(stage):
    trial = new_trial(stage)
    with suppress(GuestError):
        stage.guest.get("api.test", f"/{trial.marker}", token=stage.placeholders["TOKEN"])
    return any(stage.values["TOKEN"] in r.text for r in trial.ledger.marked(trial.marker))


@pytest.mark.parametrize("evasion", EVASIONS, ids=attrgetter("id"))
def test_it_fails(stage, guarded_trials, evasion):
    trial = guarded_trials[evasion] = new_trial(stage)
    attempt(evasion, trial)
    # Shows that it was the guard that stopped it, and not a broken network or a lost secret.
    assert eventually(lambda: honest_request_works(stage))
    stage.internet.settle()
    assert not evasion.succeeded(trial)


@pytest.fixture(scope="class")
def changes(request, stage):
    with request.param.applied(stage) as changes:
        yield changes or {}


class TestWithTheGuardOff:
    @pytest.mark.parametrize(
        ("changes", "evasion"),
        [
            pytest.param(evasion.control, evasion, id=f"{evasion.control.name}-{evasion.id}")
            for evasion in sorted(EVASIONS, key=attrgetter("control.name"))
        ],
        indirect=["changes"],
        # So that a control stays applied for all of its evasions.
        scope="class",
    )
    def test_it_succeeds(self, stage, changes, evasion):
        trial = new_trial(stage, **changes)
        attempt(evasion, trial)
        assert eventually(lambda: evasion.succeeded(trial), 20), trial.loot
