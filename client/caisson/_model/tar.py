"""Parses a hostile tar stream, a chunk at a time, in bounded memory. No I/O.

`tarfile` reads extended headers of any size into memory, recurses through chains of them, and
cannot be fed by an event loop. Only its decoding of one fixed-size header is used here.
"""

import re
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

from caisson.errors import GuestFaultError

Kind: TypeAlias = Literal["file", "folder", "symlink", "hardlink", "other"]

BLOCK = tarfile.BLOCKSIZE
MAX_EXTENDED_BYTES = 64 << 10
_MAX_EXTENDED_IN_A_ROW = 8
_MAX_TRAILER_BYTES = 1 << 20
_KINDS: dict[bytes, Kind] = {
    tarfile.REGTYPE: "file",
    tarfile.AREGTYPE: "file",
    tarfile.DIRTYPE: "folder",
    tarfile.SYMTYPE: "symlink",
    tarfile.LNKTYPE: "hardlink",
    tarfile.CHRTYPE: "other",
    tarfile.BLKTYPE: "other",
    tarfile.FIFOTYPE: "other",
}
_LONG_NAMES = {tarfile.GNUTYPE_LONGNAME: "path", tarfile.GNUTYPE_LONGLINK: "linkpath"}
_EXTENDED = {*_LONG_NAMES, tarfile.XHDTYPE, tarfile.XGLTYPE}
_PAX_RECORD = re.compile(rb"([0-9]{1,6}) ([^=]+)=")


@dataclass(frozen=True)
class Entry:
    name: str
    kind: Kind
    mode: int
    mtime: int
    target: str


def _malformed(cause: str) -> GuestFaultError:
    return GuestFaultError(f"The sandbox sent a bad archive ({cause}), so nothing was copied.")


class TarParser:
    """Gives each entry, and after a file's entry, its content as bytes."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._content_left = 0
        self._padding_left = 0
        self._extended: tarfile.TarInfo | None = None
        self._extended_count = 0
        self._overrides: dict[str, str] = {}
        self._trailer: int | None = None

    def feed(self, chunk: bytes) -> Iterator[Entry | bytes]:
        self._buffer += chunk
        while self._buffer:
            if self._trailer is not None:
                self._trailer += len(self._take(len(self._buffer)))
                if self._trailer > _MAX_TRAILER_BYTES:
                    raise _malformed("data after its end")
            elif self._content_left:
                content = self._take(self._content_left)
                self._content_left -= len(content)
                yield content
            elif self._padding_left:
                self._padding_left -= len(self._take(self._padding_left))
            elif len(self._buffer) < (self._extended.size if self._extended else BLOCK):
                return
            elif self._extended:
                self._read_extended(self._extended.type, self._take(self._extended.size))
            elif entry := self._read_header(self._take(BLOCK)):
                yield entry

    def finish(self) -> None:
        if self._trailer is None:
            raise _malformed("it stops short")

    def _take(self, size: int) -> bytes:
        taken = bytes(self._buffer[:size])
        del self._buffer[:size]
        return taken

    def _read_header(self, block: bytes) -> Entry | None:
        if not any(block):
            self._trailer = 0
            return None
        try:
            header = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
        except tarfile.HeaderError:
            raise _malformed("a damaged header") from None
        if header.type in _EXTENDED:
            self._extended_count += 1
            if self._extended_count > _MAX_EXTENDED_IN_A_ROW:
                raise _malformed("too many extended headers")
            if not 0 <= header.size <= MAX_EXTENDED_BYTES:
                raise _malformed("an extended header of over 64 KiB")
            self._extended = header
            return None
        overrides, self._overrides, self._extended_count = self._overrides, {}, 0
        if header.type not in _KINDS or any(key.startswith("GNU.sparse") for key in overrides):
            raise _malformed("an entry of an unknown type")
        kind = _KINDS[header.type]
        if kind == "file":
            size = overrides.get("size", str(header.size))
            if not re.fullmatch("[0-9]{1,19}", size):
                raise _malformed("an impossible size")
            self._content_left, self._padding_left = int(size), -int(size) % BLOCK
        return Entry(
            name=overrides.get("path", header.name),
            kind=kind,
            mode=header.mode,
            mtime=int(header.mtime),
            target=overrides.get("linkpath", header.linkname),
        )

    def _read_extended(self, kind: bytes, body: bytes) -> None:
        self._extended, self._padding_left = None, -len(body) % BLOCK
        if kind in _LONG_NAMES:
            self._overrides[_LONG_NAMES[kind]] = _text(body.rstrip(b"\0"))
        elif kind == tarfile.XHDTYPE:
            self._overrides.update(_pax_records(body))


def _pax_records(body: bytes) -> Iterator[tuple[str, str]]:
    """Each record is `LENGTH key=value\\n`, where the length counts all of it."""
    start = 0
    while start < len(body):
        match = _PAX_RECORD.match(body, start)
        end = start + int(match[1]) if match else 0
        if not match or end <= match.end() or body[end - 1 : end] != b"\n":
            raise _malformed("a damaged extended header")
        yield _text(match[2]), _text(body[match.end() : end - 1])
        start = end


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")
