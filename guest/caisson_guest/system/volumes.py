"""Mounts volumes from the spare drives."""

import fcntl
import os
import time
from contextlib import suppress
from io import FileIO

from caisson_guest.model import errors
from caisson_guest.model.errors import AgentError
from caisson_guest.system import accounts, linux
from caisson_proto.guest.v1 import agent_pb2

_DRIVES = ("/dev/vdd", "/dev/vde", "/dev/vdf", "/dev/vdg")
_BLKFLSBUF = 0x1261
_RESIZE_SECONDS = 45


def mount(request: agent_pb2.MountVolumeRequest) -> agent_pb2.MountVolumeResponse:
    path = request.path
    if request.slot >= len(_DRIVES):
        raise AgentError(errors.LIMIT_EXCEEDED, f"A sandbox has at most {len(_DRIVES)} volumes.")
    if not path.startswith("/") or "\0" in path or os.path.realpath(path) == "/":
        raise AgentError(
            errors.INVALID_ARGUMENT, "A volume needs an absolute path other than /, such as /data."
        )
    drive = _DRIVES[request.slot]
    try:
        _make_mount_point(path)
        if os.stat(path).st_dev != os.stat(drive).st_rdev:
            _await_contents(drive, request.size_bytes)
            flags = linux.MS_NOATIME | (linux.MS_RDONLY if request.read_only else 0)
            linux.mount(drive, path, "ext4", flags, "noinit_itable")
        if not request.read_only:
            _adopt_if_fresh(path)
    except OSError as error:
        raise errors.from_os_error(error, f"mount a volume at {path}") from error
    return agent_pb2.MountVolumeResponse()


def is_on(descriptor: int, slot: int) -> bool:
    return slot < len(_DRIVES) and os.fstat(descriptor).st_dev == os.stat(_DRIVES[slot]).st_rdev


def _make_mount_point(path: str) -> None:
    """As the default user where it may, so that new folders in its home are its own."""
    with suppress(AgentError, PermissionError), accounts.acting_as(accounts.current().find("")):
        os.makedirs(path, exist_ok=True)
    os.makedirs(path, exist_ok=True)


def await_size(device: FileIO, size: int) -> None:
    deadline = time.monotonic() + _RESIZE_SECONDS
    while device.seek(0, os.SEEK_END) < size:
        if time.monotonic() > deadline:
            raise AgentError(errors.INTERNAL, f"{device.name} did not grow to {size} bytes.")
        time.sleep(0.005)


def _await_contents(drive: str, size: int) -> None:
    with open(drive, "rb", 0) as device:
        await_size(device, size)
        # The cache may still hold the zeros of the spare drive.
        fcntl.ioctl(device, _BLKFLSBUF)


def _adopt_if_fresh(path: str) -> None:
    """Leaves a new volume empty, as `git clone` and `initdb` demand, and the default user's."""
    with os.scandir(path) as entries:
        if any(entry.name != "lost+found" for entry in entries):
            return
    with suppress(AgentError, FileNotFoundError):
        owner = accounts.current().find("")
        os.rmdir(os.path.join(path, "lost+found"))
        os.chown(path, owner.uid, owner.gid)
