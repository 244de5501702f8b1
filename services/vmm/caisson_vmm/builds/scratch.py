"""Users' bytes while they are on the host: within limits, in a folder that each start empties."""

import asyncio
import tempfile
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from caisson_lib.base.errors import CaissonError, Reason
from caisson_vmm.builds.confined.parser import unpack
from caisson_vmm.host.disk_budget import require_space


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
        async with aclosing(unpack(file, self.folder)) as chunks:
            async for chunk in chunks:
                if (used := used + len(chunk)) > self.limit:
                    raise too_large(what, self.limit)
                yield chunk

    async def append(self, file: IO[bytes], chunk: bytes) -> None:
        require_space(self.folder, len(chunk) + self.reserve)
        await asyncio.to_thread(file.write, chunk)
