"""The rules for volumes: one writer or many readers, and no copy or rewind of a writable one."""

from collections.abc import Sequence
from itertools import combinations
from pathlib import PurePosixPath

from caisson_lib.errors import CaissonError, Reason
from caisson_proto.api.v1.sandbox_pb2 import VolumeMount
from caisson_scheduler.lifecycle import Action
from caisson_scheduler.records import Mount, Volume

MAX_MOUNTS = 4
_KERNEL_FOLDERS = ("proc", "sys", "dev")
_HARM = {
    Action.SNAPSHOT: "A snapshot would hold a second copy of it",
    Action.FORK: "Each fork would be another writer",
    Action.ROLLBACK: "A rollback would undo what was written to it",
}


def mount_path(text: str) -> str:
    parts = [part for part in text.split("/") if part not in ("", ".")]
    if not parts or ".." in parts or parts[0] in _KERNEL_FOLDERS:
        raise CaissonError(
            Reason.INVALID_ARGUMENT,
            f"A volume cannot be mounted at {text!r}. Give an absolute path such as /data, "
            "without '..' and outside /proc, /sys and /dev.",
        )
    return "/" + "/".join(parts)


def new_mount(asked: VolumeMount, volume: Volume) -> Mount:
    return Mount(
        volume=volume.name,
        volume_id=volume.id,
        revision_id=volume.revision_id,
        path=mount_path(asked.path),
        read_only=asked.read_only,
    )


def check_layout(mounts: Sequence[Mount]) -> None:
    if len(mounts) > MAX_MOUNTS:
        raise CaissonError(
            Reason.LIMIT_EXCEEDED,
            f"A sandbox can have {MAX_MOUNTS} volumes, counting those that its snapshot brings.",
        )
    for one, other in combinations(mounts, 2):
        if one.volume_id == other.volume_id:
            raise CaissonError(
                Reason.INVALID_ARGUMENT, f"Volume {one.volume!r} is mounted twice. Mount it once."
            )
        outer, inner = sorted((one.path, other.path), key=len)
        if PurePosixPath(inner).is_relative_to(outer):
            raise CaissonError(
                Reason.INVALID_ARGUMENT,
                f"The volumes at {outer!r} and {inner!r} overlap. Give each a folder of its own.",
            )


def check_attachable(mount: Mount, volume: Volume) -> None:
    if volume.writer_id:
        holder = f"attached for writing to sandbox {volume.writer_id}"
    elif volume.reader_ids and not mount.read_only:
        holder = f"attached read-only to sandbox {volume.reader_ids[0]}"
    else:
        return
    raise CaissonError(
        Reason.WRONG_STATE,
        f"Volume {volume.name!r} is {holder}, and a volume has one writer or many readers. "
        "Delete that sandbox first: a suspended one keeps its volumes.",
    )


def check_unchanged(mount: Mount, volume: Volume | None) -> Volume:
    """A snapshot's memory caches its volumes, so it can only run with them as they were."""
    if volume is None or volume.revision_id != mount.revision_id:
        raise CaissonError(
            Reason.WRONG_STATE,
            f"The snapshot was taken with volume {mount.volume!r} mounted, which has since been "
            "changed or deleted. Take the snapshot again, or of a sandbox without volumes.",
        )
    return volume


def writable(mounts: Sequence[Mount]) -> list[Mount]:
    return [mount for mount in mounts if not mount.read_only]


def check_allows(sandbox_id: str, mounts: Sequence[Mount], action: Action) -> None:
    if written := writable(mounts):
        raise CaissonError(
            Reason.WRONG_STATE,
            f"Sandbox {sandbox_id} has volume {written[0].volume!r} attached for writing. "
            f"{_HARM[action]}. Use a sandbox that mounts it read-only; suspending or deleting "
            "this one saves the volume.",
        )


def missing_from(snapshot: Sequence[Mount], mounts: Sequence[Mount]) -> tuple[Mount, ...]:
    """What must be mounted after a snapshot is restored, for the sandbox to have `mounts`."""
    for mount in snapshot:
        if mount not in mounts:
            raise CaissonError(
                Reason.WRONG_STATE,
                f"The snapshot has volume {mount.volume!r} at {mount.path!r}, and this sandbox "
                "does not have it there with the same contents. Choose another snapshot.",
            )
    return tuple(mount for mount in mounts if mount not in snapshot)
