"""Finds what deleted files have left on the drives, so that the host can drop it."""

import os
import struct

from caisson_guest.model import errors
from caisson_guest.model.errors import AgentError
from caisson_guest.rpc.calls import Methods
from caisson_guest.rpc.threads import in_thread
from caisson_guest.system import disk, linux, volumes
from caisson_proto.guest.v1 import agent_pb2 as pb

_SERVICE = "caisson.guest.v1.AgentService"

# From linux/fsmap.h. A query is a head, a low key, a high key, and room for records.
_FS_IOC_GETFSMAP = 0xC0C0583B
_HEAD = struct.Struct("<8xII48x")
_RECORD = struct.Struct("<IIQQQQ24x")
_SPECIAL_OWNER, _FREE = 0x10, 1
_U32, _U64 = (1 << 32) - 1, (1 << 64) - 1
_RECORDS = 2048


def methods() -> Methods:
    return {
        f"{_SERVICE}.ListFreeSpace": in_thread(pb.ListFreeSpaceRequest, _list_free),
    }


def _list_free(request: pb.ListFreeSpaceRequest) -> pb.ListFreeSpaceResponse:
    path = request.volume_path
    try:
        folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY) if path else os.dup(disk.descriptor())
        try:
            # Another file system's free space would be this drive's files.
            if path and not volumes.is_on(folder, request.slot):
                raise AgentError(errors.WRONG_STATE, f"The volume is no longer at {path}.")
            if request.commit:
                os.fsync(folder)
            return free_extents(folder, request.start)
        finally:
            os.close(folder)
    except OSError as error:
        raise errors.from_os_error(error, "list the free space") from error


def free_extents(descriptor: int, start: int) -> pb.ListFreeSpaceResponse:
    """ext4 lists a deleted file's blocks only once its journal holds the deletion."""
    low = _RECORD.pack(os.fstat(descriptor).st_dev, 0, start, 0, 0, 0)
    keys = low + _RECORD.pack(_U32, _U32, _U64, _U64, _U64, 0)
    first = _HEAD.size + len(keys)
    query = bytearray(first + _RECORDS * _RECORD.size)
    query[:first] = _HEAD.pack(_RECORDS, 0) + keys
    linux.ioctl(descriptor, _FS_IOC_GETFSMAP, query)
    _, count = _HEAD.unpack_from(query)
    records = memoryview(query)[first : first + count * _RECORD.size]
    bounds, end = list[int](), 0
    for _, flags, offset, owner, _, length in _RECORD.iter_unpack(records):
        end = offset + length
        if flags & _SPECIAL_OWNER and owner == _FREE:
            bounds += offset, end
    return pb.ListFreeSpaceResponse(bounds=bounds, next=end if count == _RECORDS else 0)
