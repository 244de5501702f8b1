"""What a sandbox comes back from when its VM is lost, and whether it does.

A checkpoint holds the sandbox's volumes as a snapshot does, and gives them no new revision: only
the writer's owner decides what readers see.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.model import guest_exits
from caisson_proto.api.v1 import sandbox_pb2
from caisson_scheduler.model.mounts import Mount

# Losses that are less far apart than this make a crash loop.
CRASH_LOOP_SECONDS = 3600
# How many of a sandbox's lost disks are kept as snapshots, and for how long.
SALVAGES_KEPT = 3
SALVAGE_SECONDS = 7 * 24 * 3600
# A saved volume leaves the checkpoint's memory unusable, so the next is due this soon.
AFTER_SAVE_SECONDS = 10
# A recovery is given up after this many faults.
MAX_FAULTS = 3

_RECOVERING = "It is being recovered from its checkpoint"
_FIRST_RETRY_SECONDS = 5
_LAST_RETRY_SECONDS = 300
# These pass with no change to the sandbox, so a recovery waits for as long as they last.
_SHORTAGES = (
    *(Reason.NO_CAPACITY, Reason.QUOTA_EXCEEDED, Reason.DISK_FULL),
    *(Reason.STORE_UNAVAILABLE, Reason.UNAVAILABLE, Reason.DEADLINE_EXCEEDED),
)


@dataclass(frozen=True)
class Checkpoint:
    object_id: str
    # The volumes that the object holds, with the revisions that were then their newest.
    mounts: tuple[Mount, ...]
    cold: bool
    # The object has all that was done before this.
    time: datetime
    # Of the checkpoints, or the recoveries, that have been tried since.
    failures: int = 0
    loss_time: datetime | None = None
    # How many losses have followed one another closely.
    losses: int = 0
    # The recoveries from the last loss that failed, other than for a shortage.
    faults: int = 0
    recovering: bool = False
    # It was paused when it was lost.
    paused: bool = False
    # The snapshot of the disks that the last loss left.
    salvage_id: str = ""


class Verdict(NamedTuple):
    recovers: bool
    losses: int
    state_reason: str


def interval(seconds: int, asked: sandbox_pb2.Timers) -> int:
    return asked.checkpoint_seconds if asked.HasField("checkpoint_seconds") else seconds


def on_loss(checkpoint: Checkpoint, cause: str, now: datetime, max_recoveries: int) -> Verdict:
    last, window = checkpoint.loss_time, timedelta(seconds=CRASH_LOOP_SECONDS)
    losses = 1 + (checkpoint.losses if last and now - last < window else 0)
    if cause.startswith((guest_exits.POWERED_OFF, guest_exits.REBOOTED)):
        note = "It is not recovered, since its guest meant to stop"
    elif not max_recoveries:
        note = "Automatic recovery is turned off"
    elif losses > max_recoveries:
        note = f"It is not recovered, after {losses} losses in a row"
    else:
        note = _RECOVERING
    return Verdict(note == _RECOVERING, losses, noted(cause, note))


def noted(cause: str, note: str) -> str:
    """A lost sandbox's `state_reason`, with what becomes of the sandbox."""
    return f"{cause.removesuffix(f'. {_RECOVERING}').rstrip('.')}. {note}"


def retry_seconds(failures: int) -> int:
    """The wait after one more failure than these."""
    return min(_FIRST_RETRY_SECONDS << min(failures, 16), _LAST_RETRY_SECONDS)


def faults_after(checkpoint: Checkpoint, error: CaissonError) -> int:
    return checkpoint.faults + (error.reason not in _SHORTAGES)


def volumes_in_recovery(
    checkpoint: Checkpoint, own: Sequence[Mount]
) -> tuple[tuple[Mount, ...], bool]:
    """The mounts that are taken from their volumes, and whether the sandbox must boot.

    A revision may have been acknowledged or read, so no recovery goes back past one. The
    checkpoint's memory caches the volume as it was, and cannot run with a later one.
    """
    held = {mount.path: mount.revision_id for mount in checkpoint.mounts}
    extra = tuple(mount for mount in own if held.get(mount.path) != mount.revision_id)
    return extra, checkpoint.cold or any(mount.path in held for mount in extra)


def work_lost(checkpoint: Checkpoint) -> str:
    """A loss is noticed some time after the VM has ended, so this is an upper bound."""
    seconds = ((checkpoint.loss_time or checkpoint.time) - checkpoint.time).total_seconds()
    return (
        f"it is back at its checkpoint of {checkpoint.time.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC, "
        f"so up to {int(max(seconds, 0)) + 1} s of work was lost"
    )
