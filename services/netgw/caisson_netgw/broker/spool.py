"""Keeps audit records on the worker's disk until the vault has them.

Each run of the gateway numbers its records under an id of its own, by which the vault knows a
record that it is sent twice. So nothing here need remember what has been sent.
"""

import asyncio
import logging
import os
import re
import secrets
import struct
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from caisson_lib.base.files import sync_path
from caisson_proto.api.v1.audit_pb2 import AuditRecord

log = logging.getLogger(__name__)

SEGMENT_BYTES = 256 << 10
_NAME = re.compile(r"([0-9]{12})-([0-9a-f]{32})")
# A record's length and its CRC-32.
_HEADER = struct.Struct("<II")


def frame(body: bytes) -> bytes:
    return _HEADER.pack(len(body), zlib.crc32(body)) + body


def unframe(data: bytes) -> Iterator[bytes]:
    """Ends at the first frame that a crash or a full disk left unfinished."""
    offset = 0
    while offset + _HEADER.size <= len(data):
        length, checksum = _HEADER.unpack_from(data, offset)
        offset += _HEADER.size + length
        body = data[offset - length : offset]
        if not 0 < length == len(body) or zlib.crc32(body) != checksum:
            return
        yield body


@dataclass
class _Segment:
    path: Path
    spool_id: str
    # The number of its last record.
    last: int = 0


class Spool:
    def __init__(self, folder: Path) -> None:
        self.id = secrets.token_hex(16)
        self._folder = folder
        self._segments: deque[_Segment] = deque()
        self._serial = self._number = self._delivered = self._size = 0
        self._at_last_sync = 0
        # Of the last segment, while it takes more.
        self._descriptor: int | None = None
        self._failing = False

    def recover(self) -> list[tuple[str, AuditRecord]]:
        """What earlier runs left, in order, each with its spool's id. Call it first."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = []
        for path in sorted(self._folder.iterdir()):
            if name := _NAME.fullmatch(path.name):
                self._serial = int(name[1])
                if records := list(map(AuditRecord.FromString, unframe(path.read_bytes()))):
                    self._segments.append(_Segment(path, name[2], records[-1].sequence))
                    found += [(name[2], record) for record in records]
                else:
                    path.unlink()
        return found

    def append(self, record: AuditRecord) -> None:
        """Numbers the record. Once this returns, it outlives the process, if the disk has room."""
        record.sequence = self._number = self._number + 1
        data = frame(record.SerializeToString())
        try:
            descriptor = self._writable()
            # At an offset, so that the next record covers what a short write leaves.
            if os.pwrite(descriptor, data, self._size) < len(data):
                raise OSError("the disk is full")
        except OSError as error:
            if not self._failing:
                log.warning("audit records wait in memory only", extra={"error": str(error)})
            self._failing = True
        else:
            self._failing = False
            self._size += len(data)
            self._segments[-1].last = self._number

    def release(self, spool_id: str, number: int) -> None:
        """The vault has all of a spool's records up to this one."""
        if spool_id == self.id:
            self._delivered = number
        while len(self._segments) > (self._descriptor is not None):
            oldest = self._segments[0]
            if oldest.spool_id != spool_id or oldest.last > number:
                return
            with suppress(OSError):
                self._segments.popleft().path.unlink()

    async def sync(self) -> None:
        """Guards against a power cut the records that have waited since the last call."""
        overdue, self._at_last_sync = self._delivered < self._at_last_sync, self._number
        if overdue:
            await asyncio.to_thread(_sync, [*(each.path for each in self._segments), self._folder])

    def close(self) -> None:
        self._end_segment()
        self.release(self.id, self._delivered)

    def _writable(self) -> int:
        if self._descriptor is None or self._size >= SEGMENT_BYTES:
            self._end_segment()
            self._serial += 1
            path = self._folder / f"{self._serial:012}-{self.id}"
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            self._size = 0
            self._segments.append(_Segment(path, self.id))
        return self._descriptor

    def _end_segment(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


def _sync(paths: list[Path]) -> None:
    for path in paths:
        with suppress(FileNotFoundError):
            sync_path(path)
