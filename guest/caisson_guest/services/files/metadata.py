"""What is known of a path: its status, its extended attributes and where it leads."""

import os
import stat
from collections.abc import Sequence
from contextlib import suppress

from caisson_guest.model.errors import as_text
from caisson_guest.system import accounts
from caisson_proto.api.v1 import file_pb2

_TYPES = {
    stat.S_IFREG: file_pb2.FILE_TYPE_FILE,
    stat.S_IFDIR: file_pb2.FILE_TYPE_FOLDER,
    stat.S_IFLNK: file_pb2.FILE_TYPE_SYMLINK,
}
# The years 1 to 9999, which is all that a Timestamp may hold.
_EARLIEST, _LATEST = -62_135_596_800, 253_402_300_799
_NAMESPACE = "user."
_MAX_ATTRIBUTE_BYTES = 8192


def describe(path: str, status: os.stat_result, names: accounts.Accounts) -> file_pb2.FileInfo:
    info = file_pb2.FileInfo(
        path=as_text(path),
        type=_type(status),
        size=status.st_size,
        mode=stat.S_IMODE(status.st_mode),
        owner=names.user_name(status.st_uid)[:256],
        group=names.group_name(status.st_gid)[:256],
        uid=status.st_uid,
        gid=status.st_gid,
    )
    for time, nanoseconds in (
        (info.modify_time, status.st_mtime_ns),
        (info.access_time, status.st_atime_ns),
        (info.change_time, status.st_ctime_ns),
    ):
        seconds, time.nanos = divmod(nanoseconds, 1_000_000_000)
        time.seconds = min(max(seconds, _EARLIEST), _LATEST)
    # The user may not be allowed to know more, or the path may be gone by now.
    with suppress(OSError):
        if stat.S_ISLNK(status.st_mode):
            _add_link(info, path)
        else:
            _add_attributes(info, path)
    return info


def copy_attributes(path: str, descriptor: int) -> None:
    """All of them, which includes ACLs, but not the capabilities that any write removes."""
    for name in os.listxattr(descriptor):
        os.removexattr(descriptor, name)
    for name in os.listxattr(path):
        if name != "security.capability":
            os.setxattr(descriptor, name, os.getxattr(path, name))


def replace_attributes(descriptor: int, attributes: Sequence[str], prefix: str) -> None:
    """Each attribute is `name=value`. Old ones stay unless their names have the prefix."""
    for name in _attribute_names(descriptor):
        if name.startswith(_NAMESPACE + prefix):
            os.removexattr(descriptor, name)
    for attribute in attributes:
        name, _, value = attribute.partition("=")
        os.setxattr(descriptor, _NAMESPACE + name, value.encode())


def _type(status: os.stat_result) -> file_pb2.FileType.ValueType:
    return _TYPES.get(stat.S_IFMT(status.st_mode), file_pb2.FILE_TYPE_OTHER)


def _add_link(info: file_pb2.FileInfo, path: str) -> None:
    info.symlink_target = as_text(os.readlink(path))
    status = os.stat(path)
    info.link_end.path = as_text(os.path.realpath(path))
    info.link_end.type = _type(status)
    info.link_end.mode = stat.S_IMODE(status.st_mode)


def _add_attributes(info: file_pb2.FileInfo, path: str) -> None:
    room = _MAX_ATTRIBUTE_BYTES
    for name in _attribute_names(path):
        value = os.getxattr(path, name)
        room -= len(name) + len(value)
        if room < 0:
            return
        info.attributes[as_text(name.removeprefix(_NAMESPACE))] = as_text(os.fsdecode(value))


def _attribute_names(file: int | str) -> list[str]:
    return [name for name in os.listxattr(file) if name.startswith(_NAMESPACE)]
