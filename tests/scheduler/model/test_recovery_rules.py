import random
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from caisson_scheduler.model import checkpoints
from caisson_scheduler.model.checkpoints import CRASH_LOOP_SECONDS, Checkpoint
from caisson_scheduler.model.mounts import Mount
from caisson_vmm.model.exit_reason import why_ended

START = datetime(2030, 1, 1, tzinfo=UTC)
PLAIN = Checkpoint("object", (), False, START)


def test_recoveries_are_bounded_in_any_hour_and_a_quiet_hour_is_forgiven():
    chance = random.Random(1)
    for _ in range(200):
        checkpoint, now, most, recoveries = PLAIN, START, chance.randrange(5), []
        for _ in range(20):
            gap = chance.choice((1, 600, CRASH_LOOP_SECONDS - 1, CRASH_LOOP_SECONDS))
            now += timedelta(seconds=gap)
            verdict = checkpoints.on_loss(checkpoint, "it crashed", now, most)
            checkpoint = replace(checkpoint, loss_time=now, losses=verdict.losses)
            recoveries += [now] * verdict.recovers
            assert sum((now - then).total_seconds() < 3600 for then in recoveries) <= most
            assert verdict.recovers or not most or gap < CRASH_LOOP_SECONDS


def test_a_guest_that_panicked_comes_back_and_one_that_meant_to_stop_does_not():
    last_words = (
        "reboot: Power down",
        "reboot: Restarting system",
        "Kernel panic - not syncing: x",
    )
    causes = [why_ended(f"[    1.000000] {words}") for words in last_words]
    verdicts = [checkpoints.on_loss(PLAIN, cause, START, 3) for cause in causes]
    assert [verdict.recovers for verdict in verdicts] == [False, False, True]


def test_no_recovery_shows_a_volume_older_than_its_revision_or_under_stale_memory():
    chance = random.Random(2)
    for _ in range(200):
        own = [Mount("v", str(n), chance.choice("ab"), f"/{n}", False) for n in range(4)]
        held = [replace(mount, revision_id="a") for mount in own if chance.random() < 0.7]
        extra, cold = checkpoints.volumes_in_recovery(replace(PLAIN, mounts=tuple(held)), own)
        seen = {mount.path: mount.revision_id for mount in (*held, *extra)}
        assert seen == {mount.path: mount.revision_id for mount in own}
        assert cold == any(seen[mount.path] != mount.revision_id for mount in held)
