"""A part of a file, read as a file."""

import io
import os
from typing import IO, Any, Self

from caisson_vmm.builds.confined.channel import Message


class Span(io.RawIOBase):
    """It has a position of its own, and does not close the descriptor."""

    def __init__(self, descriptor: int, start: int, size: int) -> None:
        self.descriptor, self.start, self.size = descriptor, start, size
        self._position = 0

    @classmethod
    def of(cls, file: "IO[bytes] | Self") -> "Span":
        if isinstance(file, Span):
            return Span(file.descriptor, file.start, file.size)
        file.flush()
        return Span(file.fileno(), 0, os.fstat(file.fileno()).st_size)

    @classmethod
    def named_in(cls, request: Message) -> "Span":
        assert request.descriptor is not None
        return Span(request.descriptor, request.fields["start"], request.fields["size"])

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self.size - self._position))
        data = os.pread(self.descriptor, count, self.start + self._position) if count else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
