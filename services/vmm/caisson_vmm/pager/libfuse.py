"""libfuse's low-level interface, as `fuse_lowlevel.h` declares it on x86-64.

The Python bindings of libfuse mount and read the device themselves, so with them no process could
take over another's connection and the requests that it had read.
"""

import ctypes
import os
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, Structure, c_double, c_int, c_int64, c_uint, c_uint64
from ctypes import c_void_p as Pointer
from functools import cache
from typing import Any

from caisson_vmm.host.fuse import library_name

ASYNC_READ = 1 << 0
PARALLEL_DIROPS = 1 << 18
DIRECT_IO = 1 << 1
KEEP_CACHE = 1 << 2
SET_SIZE = 1 << 3


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Stat(Structure):
    _fields_ = (
        *_fields(c_uint64, "dev ino nlink"),
        *_fields(c_uint, "mode uid gid padding"),
        *_fields(c_int64, "rdev size blksize blocks atime atime_ns mtime mtime_ns ctime ctime_ns"),
        ("reserved", c_int64 * 3),
    )


class Entry(Structure):
    _fields_ = (
        *_fields(c_uint64, "ino generation"),
        ("attr", Stat),
        *_fields(c_double, "attr_timeout entry_timeout"),
    )


class ConnectionInfo(Structure):
    _fields_ = _fields(
        c_uint, "major minor max_write max_read max_readahead capable want max_background"
    )


class FileInfo(Structure):
    _fields_ = (("flags", c_int), ("options", c_uint))


class Context(Structure):
    _fields_ = (*_fields(c_uint, "uid gid"), ("pid", c_int))


class _Arguments(Structure):
    _fields_ = (("argc", c_int), ("argv", POINTER(ctypes.c_char_p)), ("allocated", c_int))


class _Buffer(Structure):
    _fields_ = (("size", c_uint64), ("flags", c_int), ("mem", Pointer), ("rest", c_int64 * 4))


_INODE = (Pointer, c_uint64)
# Each operation's place in `struct fuse_lowlevel_ops`, and its parameters.
_OPERATIONS: dict[str, tuple[int, tuple[Any, ...]]] = {
    "init": (0, (Pointer, POINTER(ConnectionInfo))),
    "lookup": (2, (*_INODE, ctypes.c_char_p)),
    "getattr": (4, _INODE),
    "setattr": (5, (*_INODE, POINTER(Stat), c_int)),
    "open": (14, (*_INODE, POINTER(FileInfo))),
    "read": (15, (*_INODE, c_uint64, c_int64)),
    "write": (16, (*_INODE, Pointer, c_uint64, c_int64)),
    "fsync": (19, _INODE),
    "fallocate": (40, (*_INODE, c_int, c_int64, c_int64)),
}


@cache
def _function(name: str, result: Any, *parameters: Any, slow: bool = False) -> Any:
    """Only a `slow` one lets other threads run, since taking turns costs more than most calls."""
    function = (ctypes.CDLL if slow else ctypes.PyDLL)(library_name())[name]
    function.restype, function.argtypes = result, parameters
    return function


def reply_error(request: int, number: int) -> None:
    _function("fuse_reply_err", c_int, Pointer, c_int)(request, number)


def reply_entry(request: int, entry: Entry) -> None:
    _function("fuse_reply_entry", c_int, Pointer, POINTER(Entry))(request, entry)


def reply_attributes(request: int, attributes: Stat, seconds: float) -> None:
    reply = _function("fuse_reply_attr", c_int, Pointer, POINTER(Stat), c_double)
    reply(request, attributes, seconds)


def reply_open(request: int, info: Any) -> None:
    _function("fuse_reply_open", c_int, Pointer, POINTER(FileInfo))(request, info)


def reply_data(request: int, address: int, size: int) -> None:
    reply = _function("fuse_reply_buf", c_int, Pointer, Pointer, c_uint64, slow=True)
    reply(request, address, size)


def reply_written(request: int, size: int) -> None:
    _function("fuse_reply_write", c_int, Pointer, c_uint64)(request, size)


def context_of(request: int) -> Context:
    context: Context = _function("fuse_req_ctx", POINTER(Context), Pointer)(request).contents
    return context


def address_of(buffer: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


class Session:
    def __init__(self, device: int, handler_of: Callable[[str], Callable[..., None]]) -> None:
        """`device` is a /dev/fuse that is mounted already."""
        table = (Pointer * (max(place for place, _ in _OPERATIONS.values()) + 1))()
        self._callbacks = []
        for name, (place, parameters) in _OPERATIONS.items():
            self._callbacks.append(callback := CFUNCTYPE(None, *parameters)(handler_of(name)))
            table[place] = ctypes.cast(callback, Pointer)
        arguments = _Arguments(1, (ctypes.c_char_p * 2)(b"pager"))
        new = _function(
            "fuse_session_new", Pointer, POINTER(_Arguments), Pointer, c_uint64, Pointer
        )
        self._session = new(arguments, table, ctypes.sizeof(table), None)
        mount = _function("fuse_session_mount", c_int, Pointer, ctypes.c_char_p)
        if not self._session or mount(self._session, os.fsencode(f"/dev/fd/{device}")):
            raise OSError("libfuse did not take the connection")

    def process(self, request: memoryview) -> None:
        process = _function("fuse_session_process_buf", None, Pointer, POINTER(_Buffer))
        process(self._session, _Buffer(len(request), 0, address_of(request)))
