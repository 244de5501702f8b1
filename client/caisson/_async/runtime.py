"""All that differs between asyncio and blocking code, beside `caisson._sync.runtime`."""

import asyncio
import inspect
import itertools
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Awaitable,
    Callable,
    Hashable,
    Iterable,
    Sequence,
)
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import BinaryIO, TypeAlias, TypeVar

import httpx

T = TypeVar("T")

Outcome: TypeAlias = Awaitable[T]
Source: TypeAlias = str | bytes | BinaryIO | Iterable[bytes] | AsyncIterable[bytes]

LATE_IMPORTS = ("anyio._backends._asyncio",)

sleep = asyncio.sleep
blocking = asyncio.to_thread


def connection_owner() -> Hashable:
    """Connections cannot be shared beyond this."""
    return asyncio.get_running_loop()


def make_safe_to_abandon(response: httpx.Response) -> None:
    """The event loop closes an abandoned generator, in a task of its own."""


def call_later(delay: float, action: Callable[[], None]) -> Callable[[], None]:
    """Returns what cancels the call."""
    return asyncio.get_running_loop().call_later(delay, action).cancel


async def notify(callback: Callable[[T], object], value: T) -> None:
    if inspect.isawaitable(outcome := callback(value)):
        await outcome


async def iterate(chunks: Iterable[bytes] | AsyncIterable[bytes]) -> AsyncGenerator[bytes, None]:
    if isinstance(chunks, AsyncIterable):
        async for item in chunks:
            yield item
    else:
        iterator = iter(chunks)
        while (chunk := await blocking(lambda: next(iterator, None))) is not None:
            yield chunk


@asynccontextmanager
async def concurrently(work: Callable[[], Awaitable[None]]) -> AsyncGenerator[None, None]:
    """Runs `work`, which must not raise, for no longer than the block."""
    task = asyncio.ensure_future(work())
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


def repeating(
    step: Callable[[], Awaitable[bool]], pauses: Sequence[float]
) -> AbstractAsyncContextManager[None]:
    """Runs `step` after each pause, of which the last repeats, while it is true."""

    async def repeat() -> None:
        for pause in itertools.chain(pauses, itertools.repeat(pauses[-1])):
            await sleep(pause)
            if not await step():
                return

    return concurrently(repeat)
