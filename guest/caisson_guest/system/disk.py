"""The sandbox's writable disk, whose own mount has no path once the root has changed."""

import errno
import os
import struct

from caisson_guest.model import errors
from caisson_guest.model.errors import AgentError
from caisson_guest.system import linux, volumes
from caisson_proto.guest.v1 import agent_pb2

DRIVE = "vdc"
_EXT4_IOC_RESIZE_FS = 0x40086610
_CANNOT_GROW = {
    errno.EOPNOTSUPP: "an earlier release formatted it",
    errno.EPERM: "its file system has errors",
}

_mount = -1


def keep(path: str) -> None:
    global _mount
    _mount = os.open(path, os.O_RDONLY | os.O_DIRECTORY)


def descriptor() -> int:
    return _mount


def grow(request: agent_pb2.GrowDiskRequest) -> agent_pb2.GrowDiskResponse:
    try:
        with open(f"/dev/{DRIVE}", "rb", 0) as device:
            volumes.await_size(device, request.size_bytes)
        blocks = request.size_bytes // os.fstatvfs(_mount).f_bsize
        # Otherwise the kernel writes out each new inode table, which is 3% of what is added.
        linux.set_mount_option(_mount, "init_itable")
        try:
            linux.ioctl(_mount, _EXT4_IOC_RESIZE_FS, bytearray(struct.pack("<Q", blocks)))
        finally:
            linux.set_mount_option(_mount, "noinit_itable")
    except OSError as error:
        cause = _CANNOT_GROW.get(error.errno or 0) or str(error.strerror).lower()
        raise AgentError(errors.LIMIT_EXCEEDED, cause) from error
    return agent_pb2.GrowDiskResponse()
