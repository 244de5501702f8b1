# Generated from _async/sources.py by tools/sync_sdk.py. Do not edit.
"""Reads whatever a caller offers as content, in chunks that the API accepts."""

import functools
import inspect
import io
import os
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing

from caisson._sync import runtime
from caisson.errors import InvalidArgumentError

CHUNK_BYTES = 512 << 10


def chunks_of(source: runtime.Source) -> Generator[bytes, None]:
    if isinstance(source, str | bytes | bytearray | memoryview):
        for piece in _split(source):
            yield piece
        return
    if isinstance(source, io.TextIOBase):
        raise InvalidArgumentError('Open the file in binary mode ("rb") to send it.')
    # `read1` returns what a pipe has now, where `read` would wait for a full chunk.
    read = getattr(source, "read1", None) or getattr(source, "read", None)
    if read and not inspect.iscoroutinefunction(read):
        source = iter(functools.partial(read, CHUNK_BYTES), b"")
    if isinstance(source, Mapping | os.PathLike | None):
        raise InvalidArgumentError(
            "Content is text, bytes, a binary file or an iterable of bytes, not "
            f"{type(source).__name__}. Serialize it, or open the file that it names."
        )
    with closing(runtime.iterate(source)) as items:
        for item in items:
            for piece in _split(item):
                yield piece


def _split(data: str | bytes | bytearray | memoryview) -> Iterable[bytes]:
    view = memoryview(data.encode() if isinstance(data, str) else data).cast("B")
    return (bytes(view[start : start + CHUNK_BYTES]) for start in range(0, len(view), CHUNK_BYTES))
