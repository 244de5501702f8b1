"""Bounds the bodies that one sandbox can make its interceptors hold. Past that, requests wait."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from weakref import WeakKeyDictionary

from caisson_netgw.policy.refusal import limited
from caisson_netgw.sandbox.state import SandboxState

_SMALL_BYTES = 1024 * 1024
_MAX_BUFFERS = 32
_MAX_LARGE_BUFFERS = 3
# A guest may leave the large ones unread.
_WAIT_SECONDS = 120

_slots: WeakKeyDictionary[SandboxState, tuple[asyncio.Semaphore, asyncio.Semaphore]]
_slots = WeakKeyDictionary()


class Reservation:
    def __init__(self, stack: AsyncExitStack, large: asyncio.Semaphore) -> None:
        self.size = 0
        self._stack = stack
        self._large = large

    @property
    def large(self) -> bool:
        return self.size > _SMALL_BYTES

    async def grow(self, more: int) -> None:
        was_large = self.large
        self.size += more
        if self.large and not was_large:
            try:
                async with asyncio.timeout(_WAIT_SECONDS):
                    await self._stack.enter_async_context(self._large)
            except TimeoutError:
                message = f"The gateway holds {_MAX_LARGE_BUFFERS} large bodies for the sandbox."
                raise limited("buffer-cap", message) from None


@asynccontextmanager
async def reserved(sandbox: SandboxState) -> AsyncIterator[Reservation]:
    """Never nest two: all who hold one could be waiting for another."""
    if sandbox not in _slots:
        _slots[sandbox] = asyncio.Semaphore(_MAX_BUFFERS), asyncio.Semaphore(_MAX_LARGE_BUFFERS)
    any_size, large = _slots[sandbox]
    async with any_size, AsyncExitStack() as stack:
        yield Reservation(stack, large)
