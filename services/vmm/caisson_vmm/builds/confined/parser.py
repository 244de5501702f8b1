"""The vmm's calls to `archives` and `documents`."""

import asyncio
import json
import os
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, closing, contextmanager
from pathlib import Path
from typing import IO, Annotated

from pydantic import Field, NonNegativeInt, RootModel

from caisson_vmm.builds.confined.channel import Message
from caisson_vmm.builds.confined.process import Confined, M, broken, checked
from caisson_vmm.builds.confined.span import Span

_MAGIC = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_CHUNK_BYTES = 512 << 10
# Each value in an answer, and above all a wrong one, costs the vmm hundreds of bytes.
_MAX_VALUES = 200_000
_Listing = RootModel[
    Annotated[dict[str, tuple[NonNegativeInt, NonNegativeInt]], Field(max_length=10_000)]
]


class Parser(Confined):
    """Of all one build's JSON."""

    def __init__(self, scratch: Path) -> None:
        super().__init__("documents", scratch)

    async def parse(self, model: type[M], document: bytes, what: str) -> M:
        request = Message({"model": model.__name__, "what": what}, document)
        return _read(model, await self.ask("parse", request))

    async def config(self, document: bytes) -> str:
        """The `config` of an image's configuration, as JSON that only a guest reads."""
        return (await self.ask("config", Message(data=document))).decode(errors="replace")


def _read(model: type[M], answer: bytes) -> M:
    if sum(map(answer.count, (b",", b"[", b"{"))) > _MAX_VALUES:
        raise broken()
    # Not by the library that read the original, so that one fault in it is not enough.
    try:
        return checked(model, json.loads(answer))
    except (ValueError, RecursionError):
        raise broken() from None


@contextmanager
def _lent(span: Span, **more: object) -> Iterator[Message]:
    """With a descriptor that cannot write."""
    descriptor = os.open(f"/proc/self/fd/{span.descriptor}", os.O_RDONLY)
    try:
        yield Message({"start": span.start, "size": span.size, **more}, descriptor=descriptor)
    finally:
        os.close(descriptor)


async def unpack(file: IO[bytes], scratch: Path) -> AsyncGenerator[bytes, None]:
    """Its content, after any gzip or zstd. Each file has a process of its own."""
    start, span = Span.of(file).read(4), Span.of(file)
    if not (kind := next((_MAGIC[each] for each in _MAGIC if start.startswith(each)), None)):
        while chunk := await asyncio.to_thread(span.read, _CHUNK_BYTES):
            yield chunk
        return
    with closing(Confined("archives", scratch)) as process, _lent(span, format=kind) as request:
        async with aclosing(process.call("unpack", request)) as answers:
            async for answer in answers:
                yield answer.data


async def list_tar(file: IO[bytes], scratch: Path) -> dict[str, tuple[int, int]]:
    """Where each regular file starts, and its size."""
    whole = Span.of(file)
    with closing(Confined("archives", scratch)) as process, _lent(whole) as request:
        listing = _read(_Listing, await process.ask("list", request)).root
    if any(start + size > whole.size for start, size in listing.values()):
        raise broken()
    return listing
