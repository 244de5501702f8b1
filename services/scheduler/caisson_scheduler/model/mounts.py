"""Volumes, sandboxes' mounts of them, and the rules for both.

A volume has at most one writer, and any number of readers, which keep the revision that they saw.
A snapshot holds its volumes' contents. Whatever else starts from it never becomes the writer.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import combinations
from pathlib import PurePosixPath

from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1 import volume_pb2
from caisson_proto.api.v1.sandbox_pb2 import VolumeMount
from caisson_scheduler.model.ids import new_id
from caisson_scheduler.model.timestamps import timestamp

MAX_MOUNTS = 4
_KERNEL_FOLDERS = ("proc", "sys", "dev")


@dataclass(frozen=True)
class Mount:
    volume: str
    volume_id: str
    revision_id: str
    path: str
    read_only: bool
    # The sandbox has a copy of its own, and is not attached to the volume.
    private_copy: bool = False
    size_mib: int = 0
    # No rollback goes back past this revision. Empty while it is `revision_id`.
    base_revision_id: str = ""

    def to_proto(self) -> VolumeMount:
        return VolumeMount(
            volume=self.volume,
            path=self.path,
            read_only=self.read_only,
            private_copy=self.private_copy,
        )


@dataclass(frozen=True)
class Volume:
    id: str
    name: str
    scope: str
    size_mib: int
    revision_id: str
    writer_id: str
    reader_ids: list[str]
    rewinds: int
    create_time: datetime
    position: int

    def to_proto(self) -> volume_pb2.Volume:
        return volume_pb2.Volume(
            id=self.id,
            name=self.name,
            scope=self.scope,
            size_mib=self.size_mib,
            writer_id=self.writer_id,
            reader_ids=self.reader_ids,
            revision=self.revision_id,
            rewinds=self.rewinds,
            create_time=timestamp(self.create_time),
        )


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
    if asked.private_copy:
        raise CaissonError(
            Reason.INVALID_ARGUMENT,
            "A private copy of a volume comes only from a fork or a snapshot. "
            "Leave `private_copy` out.",
        )
    return Mount(
        volume=volume.name,
        volume_id=volume.id,
        revision_id=volume.revision_id,
        path=mount_path(asked.path),
        read_only=asked.read_only,
        size_mib=volume.size_mib,
    )


def check_layout(mounts: Sequence[Mount]) -> None:
    if len(mounts) > MAX_MOUNTS:
        raise CaissonError(
            Reason.LIMIT_EXCEEDED,
            f"A sandbox can have {MAX_MOUNTS} volumes, counting those that its snapshot brings.",
        )
    for one, other in combinations(mounts, 2):
        if one.volume_id == other.volume_id and not (one.private_copy or other.private_copy):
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
    if volume.writer_id and not mount.read_only:
        raise CaissonError(
            Reason.WRONG_STATE,
            f"Volume {volume.name!r} is attached for writing to sandbox {volume.writer_id}, and a "
            "volume has one writer. Mount it read-only, or delete that sandbox first: a suspended "
            "one keeps its volumes.",
        )


def written(mounts: Sequence[Mount]) -> list[Mount]:
    """Those through which the sandbox is a volume's writer."""
    return [mount for mount in mounts if not (mount.read_only or mount.private_copy)]


def new_revisions(mounts: Sequence[Mount]) -> dict[str, str]:
    """An id for the next revision of each, by path."""
    return {mount.path: new_id() for mount in mounts}


def revised(mounts: Sequence[Mount], revisions: Mapping[str, str]) -> tuple[Mount, ...]:
    return tuple(
        replace(mount, revision_id=revisions[mount.path], base_revision_id=_base(mount))
        if mount.path in revisions
        else mount
        for mount in mounts
    )


def saved(mount: Mount) -> Mount:
    """No rollback goes back past its present revision."""
    return replace(mount, base_revision_id="")


def of_fork(mount: Mount, volume: Volume | None) -> Mount:
    return mount if mount.read_only else _private(mount, volume)


def of_snapshot(mount: Mount, volume: Volume | None) -> Mount:
    """A sandbox that is made from it is a reader only if the volume is still as it was."""
    if mount.read_only and volume and volume.revision_id == mount.revision_id:
        return mount
    return _private(mount, volume)


def _private(mount: Mount, volume: Volume | None) -> Mount:
    return replace(mount, private_copy=True, size_mib=volume.size_mib if volume else mount.size_mib)


def combine(
    held: Sequence[Mount], asked: Sequence[Mount], cold: bool
) -> tuple[tuple[Mount, ...], tuple[Mount, ...]]:
    """Which of a snapshot's mounts a new sandbox gets, and which it gets from their volumes."""
    by_path = {mount.path: mount for mount in held}
    extra = []
    for mount in asked:
        other = by_path.get(mount.path)
        if other and not other.private_copy and _fits(other, mount):
            continue
        if other and not cold:
            raise CaissonError(
                Reason.INVALID_ARGUMENT,
                f"The snapshot has its own copy of volume {other.volume!r} at {other.path!r}. "
                f"Leave {mount.volume!r} out to use that copy, mount it at another path, or start "
                "cold, which puts it in the copy's place.",
            )
        by_path.pop(mount.path, None)
        extra.append(mount)
    return tuple(by_path.values()), tuple(extra)


def kept_in_rollback(held: Sequence[Mount], own: Sequence[Mount], cold: bool) -> tuple[Mount, ...]:
    """The sandbox's mounts that stay as they are. The others go back to the snapshot's."""
    by_path = {mount.path: mount for mount in own}
    for mount in held:
        ours = by_path.get(mount.path)
        if not ours:
            raise _no_rollback(f"this sandbox does not have it at {mount.path!r}", mount)
        if _fits(mount, ours):
            del by_path[mount.path]
        # A snapshot's memory caches its volumes, so only a boot can do with other contents.
        elif not cold and not ours.private_copy:
            why = f"{mount.path!r} has since been saved or changed by others"
            raise _no_rollback(why, mount, "Roll back with `--cold`, which leaves it as it is")
    for mount in by_path.values():
        if mount.private_copy:
            raise CaissonError(
                Reason.WRONG_STATE,
                f"This sandbox's copy of volume {mount.volume!r} is not in the snapshot, and would "
                "be lost. Choose another snapshot, or create a sandbox from this one.",
            )
    return tuple(by_path.values())


def _base(mount: Mount) -> str:
    return mount.base_revision_id or mount.revision_id


def _fits(held: Mount, own: Mount) -> bool:
    """Going back to what a snapshot holds would undo no write but the sandbox's own."""
    alike = (held.volume_id, held.read_only) == (own.volume_id, own.read_only)
    return alike and _base(own) in (_base(held), held.revision_id)


def _no_rollback(why: str, held: Mount, way: str = "Choose another snapshot") -> CaissonError:
    return CaissonError(
        Reason.WRONG_STATE,
        f"The snapshot holds volume {held.volume!r}, and {why}. "
        f"{way}, or create a sandbox from the snapshot.",
    )
