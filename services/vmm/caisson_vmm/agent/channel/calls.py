"""Calls to a guest, in the four shapes that its services use."""

import asyncio
import socket
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any, Self

from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message

from caisson_guest.rpc import wire
from caisson_lib.base.errors import CaissonError, Reason
from caisson_vmm.agent.channel import call_limits, replies
from caisson_vmm.agent.channel.connection import Connection, Stream

_MESSAGES_PER_TURN = 32
_RUNNING = ("StartProcess", "AttachProcess")


def _may_have_run(error: CaissonError) -> CaissonError:
    """The same cause, without the advice to try again."""
    return CaissonError(
        error.reason,
        f"{error.message.partition('. ')[0]}. The command may have run, or still be running: see "
        "`caisson ps` and `caisson logs`. If this lasts, roll the sandbox back or delete it.",
    )


class Channel:
    """Failures are CaissonError. Cancelling a call cancels it in the guest. It has no timeout."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @classmethod
    async def open(cls, connected: socket.socket) -> Self:
        """Takes over a connected socket. Nothing is sent until the first call."""
        loop = asyncio.get_running_loop()
        _, connection = await loop.create_connection(Connection, sock=connected)
        return cls(connection)

    @property
    def closed(self) -> bool:
        return self._connection.error is not None

    def close(self, error: CaissonError) -> None:
        """Calls under way, and later ones, raise this error."""
        self._connection.close(error)

    async def call(self, method: MethodDescriptor, request: Message) -> Any:
        async with self._started(method, request) as stream:
            return await self._only_response(stream, method)

    async def stream(self, method: MethodDescriptor, request: Message) -> AsyncGenerator[Any, None]:
        async with self._started(method, request) as stream:
            try:
                async with aclosing(self._responses(stream, method)) as responses:
                    async for response in responses:
                        yield response
            except CaissonError as error:
                if self.closed and error.reason == Reason.GUEST_FAULT and method.name in _RUNNING:
                    raise _may_have_run(error) from None
                raise

    async def bidi(
        self, method: MethodDescriptor, first: Message, rest: AsyncIterator[Message]
    ) -> AsyncGenerator[Any, None]:
        async with self._started(method, first) as stream:
            sending = asyncio.create_task(self._send_or_end(stream, rest))
            try:
                async with aclosing(self._responses(stream, method)) as responses:
                    async for response in responses:
                        yield response
            finally:
                sending.cancel()

    async def upload(
        self, method: MethodDescriptor, first: Message, rest: AsyncIterator[Message]
    ) -> Any:
        """Stops taking requests as soon as the guest has answered, well or badly."""
        async with self._started(method, first) as stream:
            sending = asyncio.create_task(self._send_all(stream, rest))
            answer = asyncio.create_task(self._only_response(stream, method))
            try:
                await asyncio.wait([sending, answer], return_when=asyncio.FIRST_COMPLETED)
                if not answer.done():
                    sending.result()
                return await answer
            finally:
                sending.cancel()
                answer.cancel()
                await asyncio.gather(sending, answer, return_exceptions=True)

    @asynccontextmanager
    async def _started(self, method: MethodDescriptor, first: Message) -> AsyncIterator[Stream]:
        stream = await self._connection.acquire(call_limits.kind_of(method))
        try:
            await self._connection.start(stream, method.full_name, first.SerializeToString())
            yield stream
        except wire.ProtocolError as problem:
            raise self._connection.fault(problem) from None
        finally:
            self._connection.release(stream)

    async def _send_all(self, stream: Stream, requests: AsyncIterator[Message]) -> None:
        async for request in requests:
            await self._connection.send(stream, request.SerializeToString())
            if stream.ended:
                return
        self._connection.finish_sending(stream)

    async def _send_or_end(self, stream: Stream, requests: AsyncIterator[Message]) -> None:
        try:
            await self._send_all(stream, requests)
        except CaissonError as error:
            stream.end(error)

    async def _responses(
        self, stream: Stream, method: MethodDescriptor
    ) -> AsyncGenerator[Any, None]:
        count = 0
        while (payload := await self._connection.receive(stream)) is not None:
            yield replies.parse_response(method, payload)
            count += 1
            if count % _MESSAGES_PER_TURN == 0:
                await asyncio.sleep(0)

    async def _only_response(self, stream: Stream, method: MethodDescriptor) -> Any:
        payload = await self._connection.receive(stream)
        if payload is None or await self._connection.receive(stream) is not None:
            raise wire.ProtocolError(f"it did not answer {method.name} exactly once")
        return replies.parse_response(method, payload)
