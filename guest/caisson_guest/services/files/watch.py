"""Changes in a folder, from inotify(7)."""

import errno
import os
import stat
import struct
from collections.abc import Iterator
from typing import Self

from caisson_guest.model import errors
from caisson_guest.model.errors import AgentError
from caisson_guest.services.files import entries, temp_files
from caisson_guest.system import linux
from caisson_proto.api.v1 import file_pb2

Change = tuple[str, file_pb2.FileChange.ValueType]

_MODIFY = 0x2
_ATTRIB = 0x4
_MOVED_FROM = 0x40
_MOVED_TO = 0x80
_CREATE = 0x100
_DELETE = 0x200
_DELETE_SELF = 0x400
_MOVE_SELF = 0x800
_OVERFLOW = 0x4000
_IGNORED = 0x8000
_ONLY_FOLDER = 0x1000000
# Leaves out files that have no name, such as an upload under way.
_EXCLUDE_UNLINKED = 0x4000000
_IS_FOLDER = 0x40000000
_CHANGES = {
    _CREATE: file_pb2.FILE_CHANGE_CREATED,
    _MOVED_TO: file_pb2.FILE_CHANGE_CREATED,
    _MODIFY: file_pb2.FILE_CHANGE_WRITTEN,
    _DELETE: file_pb2.FILE_CHANGE_REMOVED,
    _MOVED_FROM: file_pb2.FILE_CHANGE_RENAMED,
    _ATTRIB: file_pb2.FILE_CHANGE_ATTRIBUTES,
}
_MASK = sum(_CHANGES) | _DELETE_SELF | _MOVE_SELF | _ONLY_FOLDER | _EXCLUDE_UNLINKED
_EVENT = struct.Struct("iIII")


class Watch:
    def __init__(self, folder: str, recursive: bool) -> None:
        self._root = folder.rstrip("/") + "/"
        self._recursive = recursive
        # Each watched folder's path from the root, with a final slash unless it is the root.
        self._prefixes: dict[int, str] = {}
        self.ended = False

    def __enter__(self) -> Self:
        self.descriptor = linux.inotify_init()
        try:
            self._add("")
            if self._recursive:
                for _ in self._add_below(""):
                    pass
        except BaseException:
            os.close(self.descriptor)
            raise
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.descriptor)

    def end(self) -> None:
        """For another thread: makes the descriptor readable, so that its reader wakes."""
        self.ended = True
        for watch in list(self._prefixes):
            linux.inotify_remove_watch(self.descriptor, watch)

    def changes(self) -> Iterator[Change]:
        """Gives what has happened, once the descriptor is readable."""
        events = os.read(self.descriptor, 64 * 1024)
        position = 0
        while position < len(events) and not self.ended:
            watch, mask, _, length = _EVENT.unpack_from(events, position)
            position += _EVENT.size + length
            name = os.fsdecode(events[position - length : position].rstrip(b"\0"))
            yield from self._interpret(watch, mask, name)

    def _interpret(self, watch: int, mask: int, name: str) -> Iterator[Change]:
        prefix = self._prefixes.get(watch)
        if mask & _OVERFLOW:
            yield "", file_pb2.FILE_CHANGE_OVERFLOW
            if self._recursive:
                # Some of what was lost may have been new folders.
                for _ in self._add_below(""):
                    pass
        elif prefix == "" and mask & (_DELETE_SELF | _MOVE_SELF | _IGNORED):
            self.ended = True
            yield "", _CHANGES[_MOVED_FROM if mask & _MOVE_SELF else _DELETE]
        elif mask & _IGNORED:
            self._prefixes.pop(watch, None)
        elif prefix is not None and name and (change := _CHANGES.get(mask & ~_IS_FOLDER)):
            if not self._is_upload(prefix, name, mask):
                yield prefix + name, change
            if self._recursive and mask & _IS_FOLDER:
                yield from self._follow(f"{prefix}{name}/", mask)

    def _is_upload(self, prefix: str, name: str, mask: int) -> bool:
        """An upload shows only as its file's creation. The kernel calls a nameless file #INODE."""
        if mask & _ATTRIB and name[0] == "#" and name[1:].isdigit():
            return not os.path.lexists(self._root + prefix + name)
        return name.startswith(temp_files.TEMP_PREFIX)

    def _follow(self, prefix: str, mask: int) -> Iterator[Change]:
        if mask & _MOVED_FROM:
            for watch in [key for key, each in self._prefixes.items() if each.startswith(prefix)]:
                del self._prefixes[watch]
                linux.inotify_remove_watch(self.descriptor, watch)
        elif mask & (_CREATE | _MOVED_TO) and self._try_add(prefix):
            # It may have been filled before its watch was in place.
            try:
                for path, status in self._add_below(prefix):
                    yield path, file_pb2.FILE_CHANGE_CREATED
                    if mask & _CREATE and stat.S_ISREG(status.st_mode) and status.st_size:
                        yield path, file_pb2.FILE_CHANGE_WRITTEN
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                return

    def _add_below(self, prefix: str) -> Iterator[tuple[str, os.stat_result]]:
        for path, status in entries.walk(self._root + prefix, skip_forbidden=True):
            relative = path[len(self._root) :]
            if stat.S_ISDIR(status.st_mode):
                self._try_add(relative + "/")
            yield relative, status

    def _try_add(self, prefix: str) -> bool:
        try:
            self._add(prefix)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return False
        return True

    def _add(self, prefix: str) -> None:
        try:
            watch = linux.inotify_add_watch(self.descriptor, self._root + prefix, _MASK)
        except OSError as error:
            if error.errno == errno.ENOSPC:
                raise AgentError(
                    errors.LIMIT_EXCEEDED,
                    "There are too many folders to watch. Watch a smaller tree, or raise "
                    "fs.inotify.max_user_watches in the sandbox.",
                ) from error
            raise
        self._prefixes[watch] = prefix
