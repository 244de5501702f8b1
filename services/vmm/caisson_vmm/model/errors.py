"""The errors that several layers raise, and how a caller is told of a disk's or the store's."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1.error_pb2 import ErrorReason


class BuildError(CaissonError):
    def __init__(self, message: str) -> None:
        super().__init__(Reason.TEMPLATE_BUILD_FAILED, message)


class CorruptError(Exception):
    """Stored bytes are missing, or are not the ones that were written."""


class LaunchError(CaissonError):
    """The VMM refused or ended, or the guest did not answer."""

    def __init__(self, reason: ErrorReason.ValueType, cause: str) -> None:
        super().__init__(reason, f"The VM did not start: {cause}.")
        self.cause = cause


def not_resident(sandbox_id: str) -> CaissonError:
    return CaissonError(
        Reason.NOT_RESIDENT, f"Sandbox {sandbox_id} is not running on this worker. Try again."
    )


def disk_full(action: str) -> CaissonError:
    return CaissonError(
        Reason.DISK_FULL,
        f"Cannot {action}: the worker's disk is full. Free some space there, or delete "
        "sandboxes, snapshots or volumes, and try again.",
    )


def held_in_save(sandbox_id: str) -> CaissonError:
    return CaissonError(
        Reason.NO_CAPACITY,
        f"Sandbox {sandbox_id} could not write out its files, because its worker is short of "
        "memory. Nothing was changed. Try again in a moment.",
    )


def waiting_for_disk(sandbox_id: str) -> CaissonError:
    return CaissonError(
        Reason.DISK_FULL,
        f"Sandbox {sandbox_id} is paused because its worker's disk is nearly full, and goes on "
        "when there is room. Free some space there, or suspend or delete a sandbox. The calls that "
        "list and remove this one's files, and kill its processes, work unless the disk is full.",
    )


def waiting_for_store(sandbox_id: str, cause: str) -> CaissonError:
    return CaissonError(
        Reason.STORE_UNAVAILABLE,
        f"Sandbox {sandbox_id} waits for a part of its memory or disk, and goes on once the worker "
        f"has fetched that. {cause}",
    )


@contextmanager
def storage_errors(action: str) -> Iterator[None]:
    try:
        yield
    except CorruptError as error:
        raise CaissonError(
            Reason.SNAPSHOT_CORRUPT,
            f"Cannot {action}: the store is damaged ({error}). Restore it from a backup, or use "
            "another snapshot. If only memory is hit, `--cold` boots from its disk.",
        ) from None
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise disk_full(action) from None
        raise
