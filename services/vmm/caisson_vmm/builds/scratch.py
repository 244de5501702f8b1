"""Users' bytes while they are on the host: within limits, in a folder that each start empties."""

import asyncio
import gzip
import tempfile
import zlib
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import zstandard

from caisson_lib.base.errors import CaissonError, Reason
from caisson_vmm.host.disk_budget import require_space
from caisson_vmm.model.errors import BuildError

_CHUNK_BYTES = 512 << 10
# What `zstd --long` uses, and so the most memory that one stream can claim.
_MAX_WINDOW_BYTES = 128 << 20


def too_large(what: str, limit: int) -> CaissonError:
    return CaissonError(
        Reason.LIMIT_EXCEEDED,
        f"{what} is over {limit >> 20} MiB. Make it smaller, or have the operator raise "
        "`template_disk_mib` under [vmm].",
    )


@dataclass(frozen=True)
class Scratch:
    folder: Path
    # Of one upload, and of an image's layers together, packed or not.
    limit: int
    reserve: int

    @asynccontextmanager
    async def holding(self, chunks: AsyncIterable[bytes], what: str) -> AsyncIterator[IO[bytes]]:
        with tempfile.NamedTemporaryFile(dir=self.folder) as file:
            async for chunk in chunks:
                if file.tell() + len(chunk) > self.limit:
                    raise too_large(what, self.limit)
                await self.append(file, chunk)
            file.seek(0)
            yield file

    async def unpacked(
        self, file: IO[bytes], what: str, used: int = 0
    ) -> AsyncGenerator[bytes, None]:
        """A file's content, after any gzip or zstd. With `used` bytes, it must fit the limit."""
        async with aclosing(_unpacked(file)) as chunks:
            async for chunk in chunks:
                if (used := used + len(chunk)) > self.limit:
                    raise too_large(what, self.limit)
                yield chunk

    async def append(self, file: IO[bytes], chunk: bytes) -> None:
        require_space(self.folder, len(chunk) + self.reserve)
        await asyncio.to_thread(file.write, chunk)


async def _unpacked(file: IO[bytes]) -> AsyncGenerator[bytes, None]:
    magic = file.read(4)
    file.seek(0)
    read = file.read
    if magic.startswith(b"\x1f\x8b"):
        read = gzip.GzipFile(fileobj=file, mode="rb").read
    elif magic == zstandard.FRAME_HEADER:
        decompressor = zstandard.ZstdDecompressor(max_window_size=_MAX_WINDOW_BYTES)
        read = decompressor.stream_reader(file, read_across_frames=True, closefd=False).read
    try:
        while chunk := await asyncio.to_thread(read, _CHUNK_BYTES):
            yield chunk
    except (gzip.BadGzipFile, EOFError, zlib.error, zstandard.ZstdError) as error:
        raise BuildError(f"A compressed archive is damaged: {error}.") from None
