"""Calls another service, with a deadline, the trace context and the caller.

    async with dial(home.socket("vault"), "vault") as channel:
        grants = GrantServiceStub(channel)
        await grants.RevokeGrant(request, timeout=5)

Failures are `CaissonError`. A call waits a few seconds for a peer that is restarting. Unary calls
have a default deadline; streams have none. A stream is an async generator: close it with `opened`.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, suppress
from typing import Any, TypeVar, cast

import grpc

from caisson_lib.base.errors import CaissonError, Reason, from_rpc_error
from caisson_lib.base.tasks import Tasks
from caisson_lib.observability.traceparent import HEADER
from caisson_lib.observability.tracing import current_span_context
from caisson_lib.rpc.caller import CALLER, METADATA_KEY
from caisson_lib.rpc.channels import ChannelTls, CountedChannel, RenewingChannel

T = TypeVar("T")
U = TypeVar("U")

DEFAULT_DEADLINE = 60.0


def _metadata() -> tuple[tuple[str, Any], ...]:
    metadata: dict[str, Any] = {}
    if context := current_span_context():
        metadata[HEADER] = context.header
    if caller := CALLER.get():
        metadata[METADATA_KEY] = caller.SerializeToString()
    return tuple(metadata.items())


class _Channel:
    """What generated stubs need of a channel. Interceptors would cost a task on every call."""

    def __init__(self, current: Callable[[], CountedChannel], peer: str) -> None:
        self.current = current
        self._peer = peer

    def unary_unary(self, path: str, **codec: Any) -> Callable[..., Any]:
        async def call(request: Any, *, timeout: float | None = DEFAULT_DEADLINE) -> Any:
            with self.current() as channel:
                method = await channel.method("unary_unary", path, codec, timeout)
                try:
                    return await method(request, timeout=timeout, metadata=_metadata())
                except grpc.aio.AioRpcError as error:
                    raise from_rpc_error(error, self._peer) from None

        return call

    def unary_stream(self, path: str, **codec: Any) -> Callable[..., Any]:
        async def call(request: Any, *, timeout: float | None = None) -> AsyncIterator[Any]:
            with self.current() as channel:
                method = await channel.method("unary_stream", path, codec, timeout)
                stream = method(request, timeout=timeout, metadata=_metadata())
                try:
                    async for response in stream:
                        yield response
                except grpc.aio.AioRpcError as error:
                    raise from_rpc_error(error, self._peer) from None
                finally:
                    stream.cancel()

        return call

    def stream_unary(self, path: str, **codec: Any) -> Callable[..., Any]:
        async def call(requests: AsyncIterable[Any], *, timeout: float | None = None) -> Any:
            with self.current() as channel:
                method = await channel.method("stream_unary", path, codec, timeout)
                stream = method(timeout=timeout, metadata=_metadata())
                # A peer sends its headers early only to say that it has failed.
                answered = asyncio.create_task(stream.initial_metadata())
                try:
                    # Written here, since gRPC would turn the iterator's error into a cancellation.
                    with suppress(asyncio.InvalidStateError):
                        async for request in requests:
                            if answered.done():
                                break
                            await stream.write(request)
                    await stream.done_writing()
                    return await stream
                except grpc.aio.AioRpcError as error:
                    raise from_rpc_error(error, self._peer) from None
                finally:
                    answered.cancel()
                    stream.cancel()

        return call

    def stream_stream(self, path: str, **codec: Any) -> Callable[..., Any]:
        async def call(requests: AsyncIterable[Any]) -> AsyncIterator[Any]:
            with self.current() as channel:
                method = await channel.method("stream_stream", path, codec, None)
                stream = method(metadata=_metadata())
                failures: list[Exception] = []

                async def send() -> None:
                    try:
                        async for request in requests:
                            await stream.write(request)
                        await stream.done_writing()
                    except (asyncio.InvalidStateError, grpc.aio.AioRpcError):
                        pass  # The call has ended, and its reader is told how.
                    except Exception as error:
                        failures.append(error)
                        stream.cancel()

                sending = asyncio.create_task(send())
                try:
                    async for response in stream:
                        yield response
                except grpc.aio.AioRpcError as error:
                    raise from_rpc_error(error, self._peer) from None
                except asyncio.CancelledError:
                    if failures:
                        raise failures[0] from None
                    raise
                finally:
                    stream.cancel()
                    sending.cancel()
                    await asyncio.wait([sending])

        return call


def channel_over(current: Callable[[], CountedChannel], peer: str) -> grpc.aio.Channel:
    """A channel that asks for the current gRPC channel at each call."""
    return cast(grpc.aio.Channel, _Channel(current, peer))


@asynccontextmanager
async def dial(
    address: str, peer: str, tls: ChannelTls | None = None
) -> AsyncIterator[grpc.aio.Channel]:
    """A channel for generated stubs. `peer` names the service in errors."""
    async with Tasks() as tasks:
        renewing = RenewingChannel(address, tls, tasks)
        try:
            yield channel_over(renewing.current, peer)
        finally:
            await renewing.close()


def is_connected(channel: grpc.aio.Channel) -> bool:
    return cast(_Channel, channel).current().is_connected


async def connects(channel: grpc.aio.Channel, seconds: float) -> bool:
    """Whether it is connected, or becomes so in that time."""
    with cast(_Channel, channel).current() as counted:
        await counted.wait_connected(seconds)
        return counted.is_connected


def opened(stream: AsyncIterable[T]) -> AbstractAsyncContextManager[AsyncGenerator[T, None]]:
    """Cancels a server stream when the block ends."""
    return aclosing(cast(AsyncGenerator[T, None], stream))


@asynccontextmanager
async def in_turns(
    method: Callable[[AsyncIterator[T]], AsyncIterable[U]],
) -> AsyncIterator[Callable[[T], Awaitable[U]]]:
    """One call of a method that streams both ways, and that answers each request in turn."""
    waiting: asyncio.Queue[T] = asyncio.Queue()

    async def requests() -> AsyncIterator[T]:
        while True:
            yield await waiting.get()

    async with opened(method(requests())) as responses:

        async def ask(request: T) -> U:
            waiting.put_nowait(request)
            async for response in responses:
                return response
            raise CaissonError(Reason.UNAVAILABLE, "A call ended early. Try again.")

        yield ask
