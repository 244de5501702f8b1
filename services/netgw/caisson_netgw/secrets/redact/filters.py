"""Steps that a response's body passes through on its way to the guest."""

from collections.abc import Iterator, Sequence
from typing import Protocol


class BodyFilter(Protocol):
    def feed(self, data: bytes) -> Iterator[bytes]:
        """Yields after each bounded amount of work, even with nothing to give."""

    def end(self) -> bytes:
        return b""


class Redactor(BodyFilter, Protocol):
    @property
    def changed(self) -> bool:
        """Whether anything has been replaced."""

    @property
    def waiting(self) -> int:
        """How many of the last bytes that were fed are not yet known to be clean."""


def through(filters: Sequence[BodyFilter], data: bytes) -> Iterator[bytes]:
    if not filters or not data:
        yield data
        return
    for piece in filters[0].feed(data):
        yield from through(filters[1:], piece)


def ending(filters: Sequence[BodyFilter]) -> Iterator[bytes]:
    for index, step in enumerate(filters):
        yield from through(filters[index + 1 :], step.end())


def whole(filters: Sequence[BodyFilter], data: bytes, limit: int) -> bytes | None:
    """All the output for all the input, or None if that takes more than `limit` bytes of work."""
    pieces = []
    for outputs in (through(filters, data), ending(filters)):
        for piece in outputs:
            pieces.append(piece)
            limit -= max(len(piece), 256)
            if limit < 0:
                return None
    return b"".join(pieces)
