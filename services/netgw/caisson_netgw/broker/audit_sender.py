"""Takes batches of audit records to the vault, one at a time.

Batches that follow each other closely share a stream, on which each costs less than a call.
"""

import asyncio
import time
from collections.abc import AsyncIterator

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.rpc.dial import DEFAULT_DEADLINE, opened
from caisson_netgw.vault_client import VaultClient
from caisson_proto.vault.v1.gateway_pb2 import RecordEgressRequest, RecordEgressResponse

_CLOSELY_SECONDS = 0.01
# Less than a stopping vault waits for its calls, so that it need cut none short.
_STREAM_SECONDS = 0.5


class AuditSender:
    def __init__(self, vault: VaultClient) -> None:
        self._vault = vault
        self._stream: _Stream | None = None
        self._busy_until = 0.0

    async def deliver(self, batch: RecordEgressRequest) -> RecordEgressResponse:
        """Never sends a batch twice, as its uses would be counted twice."""
        if self._stream and self._stream.takes_more:
            response = await self._stream.send(batch)
        elif time.monotonic() < self._busy_until:
            self._stream = _Stream()
            self._vault.tasks.spawn(self._stream.run(self._vault))
            response = await self._stream.send(batch)
        else:
            response = await self._vault.stub.RecordEgress(batch)
        self._busy_until = time.monotonic() + _CLOSELY_SECONDS
        return response


class _Stream:
    def __init__(self) -> None:
        self.takes_more = True
        self._batches: asyncio.Queue[RecordEgressRequest | None] = asyncio.Queue()
        self._answer: asyncio.Future[RecordEgressResponse] | None = None

    async def send(self, batch: RecordEgressRequest) -> RecordEgressResponse:
        self._answer = asyncio.get_running_loop().create_future()
        self._batches.put_nowait(batch)
        try:
            return await self._answer
        except asyncio.CancelledError:
            self._finish()  # The next batch must not get this one's verdicts.
            raise

    async def run(self, vault: VaultClient) -> None:
        failure = CaissonError(Reason.UNAVAILABLE, "The vault left audit records unanswered.")
        timer = asyncio.get_running_loop().call_later(_STREAM_SECONDS, self._finish)
        try:
            async with (
                asyncio.timeout(DEFAULT_DEADLINE),
                opened(vault.stub.StreamEgress(self._queued())) as responses,
            ):
                async for response in responses:
                    if self._answer and not self._answer.done():
                        self._answer.set_result(response)
        except CaissonError as error:
            failure = error
        except TimeoutError:
            pass
        finally:
            timer.cancel()
            self._finish()
            if self._answer and not self._answer.done():
                self._answer.set_exception(failure)

    def _finish(self) -> None:
        self.takes_more = False
        self._batches.put_nowait(None)

    async def _queued(self) -> AsyncIterator[RecordEgressRequest]:
        while (batch := await self._batches.get()) is not None:
            yield batch
