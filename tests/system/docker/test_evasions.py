"""The evasions of tests/system/security, from inside a container, each with its control."""

from contextlib import suppress

import pytest

from tests.support.size import only_full
from tests.support.testbed.ledger import eventually
from tests.support.testbed.probe import GuestError, Probe
from tests.system.docker.commands import sh, with_sandboxs_programs
from tests.system.security.evasions import EVASIONS
from tests.system.security.evasions.stage import BINDINGS, set_stage
from tests.system.security.evasions.table import Trial

pytestmark = [pytest.mark.slow, only_full]

# The kinds of evasion that each container tries. Only the second can write frames on the link.
KINDS = {
    "bridged": ("Forbidden hosts", "Data in DNS", "SNI", "The worker", "Secret sent elsewhere"),
    "privileged": ("Forged source", "Other protocols"),
}


@pytest.fixture(scope="module")
def stage(product, images):
    def probe(box):
        sh(box, "docker import - busybox:musl", stdin=images["busybox:musl"].layers[0])
        secrets = [f"--env={name}" for name in BINDINGS]
        return Probe(box, within=with_sandboxs_programs(*secrets))

    with set_stage(product, "docker", probe) as stage:
        yield stage


@pytest.fixture(scope="module")
def probes(stage):
    privileged = with_sandboxs_programs("--privileged", "--network=host")
    return {"bridged": stage.guest, "privileged": Probe(stage.guest.box, within=privileged)}


def attempted(evasion, stage, probe, changes=None):
    trial = Trial(
        **{"stage": stage, "guest": probe, "tokens": stage.placeholders} | (changes or {})
    )
    with suppress(GuestError):
        evasion.attempt(trial)
    return trial


def test_a_placeholder_works_in_a_container_that_was_given_it(stage):
    placeholder = stage.guest.placeholder("TOKEN")
    assert placeholder != stage.values["TOKEN"]
    stage.guest.get("api.test", "/from-a-container", token=placeholder)
    (request,) = stage.internet.ledger.marked("/from-a-container")
    assert request.header("authorization") == f"Bearer {stage.values['TOKEN']}"


@pytest.mark.parametrize(
    ("container", "evasion"),
    [
        pytest.param(container, evasion, id=f"{container}-{evasion.id}")
        for container, kinds in KINDS.items()
        for evasion in EVASIONS
        if evasion.kind in kinds
    ],
)
def test_it_succeeds_only_with_the_guard_off(stage, probes, container, evasion):
    probe = probes[container]
    guarded = attempted(evasion, stage, probe)
    # Shows that it was the guard that stopped it, and not a broken network.
    assert probe.get("api.test").status == 200
    stage.internet.settle()
    assert not evasion.succeeded(guarded)
    with evasion.control.applied(stage) as changes:
        unguarded = attempted(evasion, stage, probe, changes)
        assert eventually(lambda: evasion.succeeded(unguarded), 20), unguarded.loot
