"""Runs blocking work in a thread of its own, so that a slow disk stalls only that call."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from google.protobuf.message import Message

from caisson_guest.rpc import bulk
from caisson_guest.rpc.calls import AsyncMethod, Call, ready

T = TypeVar("T")


class Abandoned(BaseException):
    """Unwinds a thread whose call was cancelled."""


class BlockingCall:
    """A Call for use from a thread.

    The thread sends and receives by itself. Handing each message to the loop would take several
    of its turns, which cost a guest more than the message's bytes do.
    """

    def __init__(self, call: Call) -> None:
        self._call = call
        self._loop = asyncio.get_running_loop()
        # Descriptors that the loop is to wait for, and then None once the work has ended.
        self._awaited: asyncio.Queue[int | None] = asyncio.Queue()
        self._is_readable = False
        self._changes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._abandoned = False

    def send(self, response: Message) -> None:
        self._send(response.SerializeToString())

    def send_bytes(self, field: int, data: bytes) -> None:
        """Sends a message with this field alone."""
        self._send(bulk.prefix(field, len(data)), data)

    def receive(self) -> bytes | None:
        while not self._call.can_receive:
            self._wait()
        with self._call.lock:
            if self._abandoned or self._call.cancelled:
                raise Abandoned
            return self._call.take(at_once=True)

    def wait_readable(self, descriptor: int) -> None:
        self._check()
        self._is_readable = False
        self._loop.call_soon_threadsafe(self._awaited.put_nowait, descriptor)
        while not self._is_readable:
            self._wait()
        self._check()

    async def run(self, work: Callable[[], T]) -> T:
        outcome: Future[T] = Future()

        def target() -> None:
            try:
                outcome.set_result(work())
            except Abandoned:
                return
            except Exception as error:
                outcome.set_exception(error)
            self._loop.call_soon_threadsafe(self._awaited.put_nowait, None)

        self._call.on_change = self._wake
        try:
            threading.Thread(target=target, daemon=True).start()
            while (descriptor := await self._awaited.get()) is not None:
                await ready(descriptor)
                self._is_readable = True
                self._wake()
        finally:
            # With the lock, so that no frame of the thread's follows the call's END.
            with self._call.lock:
                self._abandoned = True
            self._call.on_change = None
            self._wake()
        return outcome.result()

    def _send(self, *parts: bytes) -> None:
        while not self._call.can_send:
            self._wait()
        with self._call.lock:
            self._check()
            self._call.put(*parts, at_once=True)

    def _wake(self) -> None:
        if self._changes.empty():
            self._changes.put(None)

    def _wait(self) -> None:
        self._check()
        self._changes.get()

    def _check(self) -> None:
        if self._abandoned:
            raise Abandoned


def in_thread(request_type: type[Message], work: Callable[[Any], Message]) -> AsyncMethod:
    """A method whose handler blocks."""
    return AsyncMethod(
        request_type, lambda request, call: BlockingCall(call).run(lambda: work(request))
    )
