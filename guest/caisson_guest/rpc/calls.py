"""One call, as its handler sees it."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple, Protocol

from google.protobuf.message import Message

from caisson_guest.rpc import wire


class Writer(Protocol):
    def __call__(self, *parts: bytes, at_once: bool = False) -> None:
        """Writes whole frames. Only `at_once` may it be called from another thread."""


class Call:
    def __init__(self, stream: int, write: Writer) -> None:
        # For a thread that serves the call: it holds the lock to `put` or `take`, and is told
        # of each frame that comes.
        self.lock = threading.Lock()
        self.on_change: Callable[[], None] | None = None
        # Set a turn of the loop before the call's task hears of it.
        self.cancelled = False
        self._stream = stream
        self._write = write
        self._sending = wire.SendWindow()
        self._receiving = wire.ReceiveWindow(stream)
        self._uploaded: deque[bytes] = deque()
        self._upload_ended = False
        self._changed = asyncio.Event()

    @property
    def can_send(self) -> bool:
        return self._sending.is_open

    @property
    def can_receive(self) -> bool:
        return bool(self._uploaded) or self._upload_ended

    async def send(self, response: Message) -> None:
        payload = response.SerializeToString()
        while not self.can_send:
            self._changed.clear()
            await self._changed.wait()
        self.put(payload)

    async def receive(self) -> bytes | None:
        """Gives an upload's next request after the first, or None at its end."""
        while not self.can_receive:
            self._changed.clear()
            await self._changed.wait()
        return self.take()

    def put(self, *parts: bytes, at_once: bool = False) -> None:
        """Sends one encoded message, once `can_send`."""
        self._sending.spend(*parts)
        header = wire.encode_header(wire.MESSAGE, self._stream, sum(map(len, parts)))
        self._write(header, *parts, at_once=at_once)

    def take(self, *, at_once: bool = False) -> bytes | None:
        """`receive`, once `can_receive`."""
        if not self._uploaded:
            return None
        payload = self._uploaded.popleft()
        if credit := self._receiving.consume(payload):
            self._write(credit, at_once=at_once)
        return payload

    def deliver(self, frame: wire.Frame) -> None:
        with self.lock:
            if frame.kind == wire.MESSAGE:
                self._receiving.arrive(frame.payload)
                self._uploaded.append(frame.payload)
            elif frame.kind == wire.CREDIT:
                self._sending.credit(frame.payload)
            elif frame.kind == wire.END:
                self._upload_ended = True
            else:
                raise wire.ProtocolError(f"it sent a frame of kind {frame.kind} on an open stream")
        (self.on_change or self._changed.set)()


class SyncMethod(NamedTuple):
    """A method that never waits, and so is answered without the cost of a task."""

    request: type[Message]
    handle: Callable[[Any], Message]


class AsyncMethod(NamedTuple):
    """A method that runs as a task. What it returns, if anything, is its last response."""

    request: type[Message]
    handle: Callable[[Any, Call], Coroutine[Any, Any, Message | None]]


Methods = dict[str, SyncMethod | AsyncMethod]


async def ready(descriptor: int, *, to_write: bool = False) -> None:
    """Waits until a descriptor can be read, or written."""
    loop = asyncio.get_running_loop()
    event = asyncio.Event()
    (loop.add_writer if to_write else loop.add_reader)(descriptor, event.set)
    try:
        await event.wait()
    finally:
        (loop.remove_writer if to_write else loop.remove_reader)(descriptor)
