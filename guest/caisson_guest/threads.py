"""Runs blocking work in a thread of its own, so that a slow disk stalls only that call."""

import asyncio
import queue
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from google.protobuf.message import Message

from caisson_guest import bulk
from caisson_guest.calls import Call, ready

T = TypeVar("T")


class Abandoned(BaseException):
    """Unwinds a thread whose call was cancelled."""


class BlockingCall:
    """A Call for use from a thread. The call's task does each step on the thread's behalf."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._loop = asyncio.get_running_loop()
        self._steps: asyncio.Queue[Callable[[], Awaitable[Any]] | None] = asyncio.Queue()
        self._results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._abandoned = False

    def send(self, response: Message) -> None:
        self._ask(partial(self._call.send, response))

    def send_bytes(self, field: int, data: bytes) -> None:
        """Sends a message with this field alone."""
        self._ask(partial(self._call.send_encoded, bulk.prefix(field, len(data)), data))

    def receive(self) -> bytes | None:
        return self._ask(self._call.receive)

    def wait_readable(self, descriptor: int) -> None:
        self._ask(partial(ready, descriptor))

    async def run(self, work: Callable[[], T]) -> T:
        outcome: Future[T] = Future()

        def in_thread() -> None:
            try:
                outcome.set_result(work())
            except Abandoned:
                return
            except Exception as error:
                outcome.set_exception(error)
            self._loop.call_soon_threadsafe(self._steps.put_nowait, None)

        threading.Thread(target=in_thread, daemon=True).start()
        try:
            while step := await self._steps.get():
                self._results.put(await step())
        finally:
            self._abandoned = True
            self._results.put(None)
        return outcome.result()

    def _ask(self, step: Callable[[], Awaitable[T]]) -> T:
        if not self._abandoned:
            self._loop.call_soon_threadsafe(self._steps.put_nowait, step)
            result: T = self._results.get()
            if not self._abandoned:
                return result
        raise Abandoned
