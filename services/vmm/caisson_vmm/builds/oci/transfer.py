"""One blob on its way into a file, over as many requests as that takes."""

import asyncio
from typing import IO

from caisson_vmm.builds.oci.image_spec import Descriptor, has_digest
from caisson_vmm.builds.oci.remote_endpoint import RemoteEndpoint, RemoteReply
from caisson_vmm.builds.oci.retries import PullError
from caisson_vmm.builds.scratch import Scratch

_BATCH_BYTES = 1 << 20


class Transfer:
    def __init__(self, descriptor: Descriptor, file: IO[bytes], scratch: Scratch) -> None:
        # All bytes ever written, so that it only grows.
        self.progress = 0
        self._descriptor = descriptor
        self._file = file
        self._scratch = scratch
        self._restarted = False

    async def attempt(self, endpoint: RemoteEndpoint) -> None:
        """Goes on from where the last one ended, and returns once the file is whole and checked."""
        offset, size = self._file.tell(), self._descriptor.size
        if not 0 < size == offset:
            path = f"blobs/{self._descriptor.digest}"
            headers = {"Range": f"bytes={offset}-"} if offset else None
            async with endpoint.request("GET", path, "it", headers) as reply:
                await self._receive(reply, offset)
        if self._file.tell() < size:
            message = f"{endpoint.host} sent only {self._file.tell()} of its {size} bytes."
            raise PullError(message, transient=True)
        if not await asyncio.to_thread(has_digest, self._file, self._descriptor.digest):
            self._file.truncate(0)
            # Pieces that do not fit together may be the fault of an earlier reply.
            again = offset > 0 and not self._restarted
            self._restarted |= again
            message = f"What {endpoint.host} sent does not match its digest. Push the image again."
            raise PullError(message, transient=again)

    async def _receive(self, reply: RemoteReply, offset: int) -> None:
        host, position = reply.head.host, reply.head.start
        if position is None or position > offset:
            raise PullError(f"{host} sent another range than was asked for.")
        size, batch = self._descriptor.size, bytearray()
        try:
            async for piece in reply.body:
                chunk = piece.data
                if position + len(chunk) > size:
                    raise PullError(f"{host} sent more than the {size} bytes that were due.")
                batch += chunk[max(0, offset - position) :]
                position += len(chunk)
                if len(batch) >= _BATCH_BYTES:
                    await self._write(batch)
        finally:
            await self._write(batch)

    async def _write(self, batch: bytearray) -> None:
        data = bytes(batch)
        batch.clear()
        await self._scratch.append(self._file, data)
        self.progress += len(data)
