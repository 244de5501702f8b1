"""The file system's operations. It has one folder, which cannot be listed.

A jailed VMM can reach the mount, so what comes here is hostile. No request can make a file larger.
"""

import errno
import mmap
import os
import stat
import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from caisson_vmm.host import served
from caisson_vmm.model.pages import PAGE
from caisson_vmm.pager import libfuse
from caisson_vmm.pager.content import Content, Drive, ReadChunk
from caisson_vmm.pager.journal import MAX_REQUEST_BYTES, MAX_SLOTS, Journal
from caisson_vmm.pager.waiting import Requester, WaitLimit
from caisson_vmm.pager.writeback import HostDisk

_ROOT = 1
# FALLOC_FL_PUNCH_HOLE and FALLOC_FL_KEEP_SIZE.
_PUNCH_HOLE = 0x03
_UNCHANGING_SECONDS = 1e9


class _Reply(threading.local):
    def __init__(self) -> None:
        # It takes no memory until it is used, so a request that waits costs less.
        self.view = memoryview(mmap.mmap(-1, MAX_REQUEST_BYTES, mmap.MAP_PRIVATE))
        self.address = libfuse.address_of(self.view)


def _folder(inode: int) -> Path:
    return Path(served.SERVED, str(inode))


def _is_drive(inode: int) -> bool:
    return (_folder(inode) / served.CHANGED).exists()


def _attributes(inode: int) -> libfuse.Stat:
    if inode == _ROOT:
        return libfuse.Stat(ino=inode, nlink=2, mode=stat.S_IFDIR | 0o111)
    data = (_folder(inode) / served.DATA).stat()
    return libfuse.Stat(
        ino=inode,
        nlink=1,
        mode=data.st_mode,
        uid=data.st_uid,
        gid=data.st_gid,
        size=data.st_size,
        blksize=PAGE,
        blocks=data.st_blocks,
        mtime=data.st_mtime_ns // 10**9,
        mtime_ns=data.st_mtime_ns % 10**9,
    )


def _attribute_seconds(inode: int) -> float:
    return 0 if _is_drive(inode) else _UNCHANGING_SECONDS


class FileSystem:
    """Works in the vmm's state folder."""

    def __init__(self, journal: Journal, cache: str, max_dirty_bytes: int) -> None:
        self._journal = journal
        self._cache = cache
        self._disk = HostDisk(max_dirty_bytes)
        self._open: dict[int, Content] = {}
        self._opening = threading.Lock()
        self._reply = _Reply()
        self._limit = WaitLimit()

    def handler_of(self, name: str) -> Callable[..., None]:
        operation = getattr(self, f"_on_{name}")

        def handle(request: int, *arguments: Any) -> None:
            try:
                operation(request, *arguments)
            except OSError as error:
                libfuse.reply_error(request, error.errno or errno.EIO)
            except Exception:
                libfuse.reply_error(request, errno.EIO)
                traceback.print_exc(file=sys.stderr)

        return handle

    def close_removed(self) -> None:
        for inode in list(self._open):
            if not (_folder(inode) / served.DATA).exists():
                del self._open[inode]

    def publish_traffic(self) -> None:
        for content in list(self._open.values()):
            if isinstance(content, Drive):
                content.traffic.publish()

    def _on_init(self, _: int, pointer: Any) -> None:
        connection = pointer.contents
        connection.want = connection.capable & (libfuse.ASYNC_READ | libfuse.PARALLEL_DIROPS)
        connection.max_write = MAX_REQUEST_BYTES
        # At this many, every VM's read-ahead would queue behind those that wait for the store.
        connection.max_background = MAX_SLOTS // 2

    def _on_lookup(self, request: int, parent: int, name: bytes) -> None:
        if parent != _ROOT or not name.isdigit() or not _ROOT < int(name) < 1 << 63:
            raise FileNotFoundError(errno.ENOENT, "no such file")
        inode = int(name)
        # Each lookup is asked again, which is how the kernel learns that a file is gone.
        entry = libfuse.Entry(inode, 0, _attributes(inode), _attribute_seconds(inode), 0)
        libfuse.reply_entry(request, entry)

    def _on_getattr(self, request: int, inode: int) -> None:
        libfuse.reply_attributes(request, _attributes(inode), _attribute_seconds(inode))

    def _on_setattr(self, request: int, inode: int, wanted: Any, which: int) -> None:
        """QEMU sets a drive's size to what it is. Nothing is changed."""
        # Even that would drop the page cache, which other VMs may share.
        self._drive(inode)
        if which & libfuse.SET_SIZE and wanted.contents.size != _attributes(inode).size:
            raise PermissionError(errno.EPERM, "the size is fixed")
        self._on_getattr(request, inode)

    def _on_open(self, request: int, inode: int, pointer: Any) -> None:
        info, uid = pointer.contents, libfuse.context_of(request).uid
        if isinstance(self._content(inode), Drive):
            allowed = uid in (0, _attributes(inode).uid)
            # Every write must reach the pager at once, to be marked before a save looks.
            info.options |= libfuse.DIRECT_IO
        else:
            allowed = not uid or info.flags & os.O_ACCMODE == os.O_RDONLY
            info.options |= libfuse.KEEP_CACHE
        if not allowed:
            raise PermissionError(errno.EACCES, "not its file")
        libfuse.reply_open(request, pointer)

    def _on_read(self, request: int, inode: int, size: int, offset: int) -> None:
        content, reply = self._content(inode), self._reply
        if size := max(min(size, content.size - offset, MAX_REQUEST_BYTES), 0):
            content.read(offset, reply.view[:size], self._reader(request, inode))
        if isinstance(content, Drive):
            content.traffic.count(size)
        libfuse.reply_data(request, reply.address, size)

    def _on_write(self, request: int, inode: int, address: int, size: int, offset: int) -> None:
        if offset + size > (drive := self._drive(inode)).size:
            raise OSError(errno.EFBIG, "the size is fixed")
        data = self._journal.payload(address, size)
        self._journal.apply_once(partial(drive.write, offset, data, self._reader(request, inode)))
        drive.traffic.count(size)
        drive.writeback.note_write(libfuse.context_of(request).uid, max(size, PAGE))
        libfuse.reply_written(request, size)

    def _on_fallocate(self, request: int, inode: int, mode: int, offset: int, length: int) -> None:
        if mode != _PUNCH_HOLE:
            raise OSError(errno.EOPNOTSUPP, "only holes are made")
        drive, reader = self._drive(inode), self._reader(request, inode)
        if (length := min(length, drive.size - offset)) > 0:
            self._journal.apply_once(partial(drive.discard, offset, length, reader))
        libfuse.reply_error(request, 0)

    def _on_fsync(self, request: int, inode: int) -> None:
        if isinstance(content := self._content(inode), Drive):
            content.traffic.count(0)
            content.writeback.note_flush(libfuse.context_of(request).uid)
            content.flush()
        libfuse.reply_error(request, 0)

    def _reader(self, request: int, inode: int) -> ReadChunk:
        context = libfuse.context_of(request)
        return Requester(self._cache, self._limit, inode, context.uid, context.pid).read_chunk

    def _content(self, inode: int) -> Content:
        if content := self._open.get(inode):
            return content
        with self._opening:
            if not (content := self._open.get(inode)):
                folder = _folder(inode)
                content = Drive(folder, self._disk) if _is_drive(inode) else Content(folder)
                self._open[inode] = content
            return content

    def _drive(self, inode: int) -> Drive:
        if not isinstance(content := self._content(inode), Drive):
            raise OSError(errno.EROFS, "it never changes")
        return content
