"""Puts what a hostile guest sends into a local file or folder, and nowhere else.

A folder is first unpacked into a staging folder inside the destination. No symbolic link is made
there until every other entry is in place, so no write can pass through one. It is then
renamed into the destination, replacing links that are there rather than following them.
Links are made as they are, wherever they lead, and nothing here ever follows one.
"""

import errno
import os
import secrets
import shutil
import stat
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from caisson._model import safe_names
from caisson._model.tar import Entry, TarParser
from caisson._transfer import links
from caisson._transfer.pack import SPECIAL
from caisson.errors import LimitExceededError
from caisson.records import Download

_MAX_ENTRIES = 5_000_000
# Links and skipped names are held in memory until the end.
_MAX_REMEMBERED_CHARACTERS = 64 << 20
_STAGING_PREFIX = ".caisson-"


def _create(path: Path, mode: int) -> BinaryIO:
    # Never setuid, never writable by others, always the owner's to read; the umask applies too.
    permissions = mode & 0o755 | 0o600
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, permissions))


class FileExtractor:
    def __init__(self, destination: Path, mode: int) -> None:
        if destination.is_dir():
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(destination))
        if destination.is_symlink() or (destination.exists() and not destination.is_file()):
            raise FileExistsError(
                errno.EEXIST, "A link or a device is in the way; name a file", str(destination)
            )
        links.refuse_marked(destination)
        destination.parent.mkdir(parents=True, exist_ok=True)
        self._destination = destination
        self._staging = destination.with_name(_STAGING_PREFIX + secrets.token_hex(8))
        self._file = _create(self._staging, mode)

    def write(self, chunk: bytes) -> None:
        self._file.write(chunk)

    def commit(self) -> Download:
        size = self._file.tell()
        self._file.close()
        with suppress(FileNotFoundError):
            self._staging.chmod(self._destination.stat().st_mode & 0o777)
        self._staging.replace(self._destination)
        return Download(size=size, skipped={})

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()
        self._staging.unlink(missing_ok=True)


class FolderExtractor:
    def __init__(self, destination: Path) -> None:
        links.refuse_marked(destination)
        self._made_destination = not destination.exists()
        destination.mkdir(parents=True, exist_ok=True)
        self._destination = destination
        self._staging = Path(tempfile.mkdtemp(prefix=_STAGING_PREFIX, dir=destination))
        self._parser = TarParser()
        self._open: tuple[BinaryIO, Path, int] | None = None
        self._links: dict[str, str] = {}
        self._skipped: dict[str, str] = {}
        self._entries = self._remembered = self._size = 0
        # A cancelled task closes this while its worker thread may still be writing.
        self._lock = threading.Lock()

    def write(self, chunk: bytes) -> None:
        with self._lock:
            for item in self._parser.feed(chunk):
                if isinstance(item, Entry):
                    self._finish_file()
                    self._add(item)
                elif self._open:
                    self._size += self._open[0].write(item)

    def commit(self) -> Download:
        with self._lock:
            self._parser.finish()
            self._finish_file()
            for name, target in self._links.items():
                self._make_link(name, target)
            # Planned in full first, so that a conflict changes nothing.
            for source, place in list(_moves(self._staging, self._destination)):
                if _is_link(place):
                    place.unlink()
                source.replace(place)
            self._made_destination = False
            return Download(size=self._size, skipped=self._skipped)

    def close(self) -> None:
        with self._lock:
            with suppress(OSError):
                self._finish_file()
            shutil.rmtree(self._staging, ignore_errors=True)
            if self._made_destination:
                with suppress(OSError):
                    self._destination.rmdir()

    def _add(self, entry: Entry) -> None:
        parts = safe_names.parts_of(entry.name)
        self._entries += 1
        if self._entries > _MAX_ENTRIES or self._remembered > _MAX_REMEMBERED_CHARACTERS:
            raise LimitExceededError(
                "The folder has too many entries. Pack it with tar in the sandbox, and copy that."
            )
        if not parts:
            return
        path = self._staging.joinpath(*parts)
        objection = _objection(entry, parts)
        # As where the file system takes `A` and `a` for one name.
        if not objection and entry.kind != "folder" and os.path.lexists(path):
            objection = "another entry has the same name here"
        if objection:
            self._skipped[entry.name] = objection
            self._remembered += len(entry.name)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        if entry.kind == "folder":
            path.mkdir(mode=entry.mode & 0o755 | 0o700, exist_ok=True)
        elif entry.kind == "symlink":
            self._links[entry.name] = entry.target
            self._remembered += len(entry.name) + len(entry.target)
        elif entry.kind == "hardlink":
            os.link(self._staging.joinpath(*safe_names.parts_of(entry.target)), path)
        else:
            self._open = (_create(path, entry.mode), path, entry.mtime)

    def _make_link(self, name: str, target: str) -> None:
        parts = safe_names.parts_of(name)
        path = self._staging.joinpath(*parts)
        try:
            path.symlink_to(target)
            try:
                if not safe_names.link_stays_inside(parts, target):
                    links.mark(path)
            except OSError:
                path.unlink()
                raise
        except OSError as error:
            self._skipped[name] = str(error.strerror)

    def _finish_file(self) -> None:
        if self._open:
            (file, path, mtime), self._open = self._open, None
            file.close()
            with suppress(OverflowError, OSError):
                os.utime(path, (mtime, mtime))


def _objection(entry: Entry, parts: list[str]) -> str | None:
    if entry.kind == "other":
        return SPECIAL
    if entry.kind == "symlink" and "\0" in entry.target:
        return "a link to an impossible name"
    if entry.kind == "symlink" and not (
        links.CAN_MARK or safe_names.link_stays_inside(parts, entry.target)
    ):
        return "a link that may lead outside the folder"
    if sys.platform == "win32" and not safe_names.is_plain_on_windows(
        f"{entry.name}/{entry.target}"
    ):
        return "a name that Windows does not allow"
    return None


def _moves(staging: Path, destination: Path) -> Iterator[tuple[Path, Path]]:
    for source in staging.iterdir():
        place = destination / source.name
        is_folder = stat.S_ISDIR(source.lstat().st_mode)
        if _is_link(place) or not place.exists() or not (is_folder or place.is_dir()):
            yield source, place
        elif is_folder and place.is_dir():
            yield from _moves(source, place)
        else:
            raise FileExistsError(
                errno.EEXIST, "A file and a folder would have the same name", str(place)
            )


def _is_link(path: Path) -> bool:
    try:
        status = path.lstat()
    except FileNotFoundError:
        return False
    if sys.platform == "win32" and status.st_reparse_tag == stat.IO_REPARSE_TAG_MOUNT_POINT:
        return True
    return stat.S_ISLNK(status.st_mode)
