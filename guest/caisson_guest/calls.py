"""One call, as its handler sees it."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from google.protobuf.message import Message

from caisson_guest import wire


class Call:
    def __init__(self, stream: int, write: Callable[[bytes], None]) -> None:
        self._stream = stream
        self._write = write
        self._sending = wire.SendWindow()
        self._receiving = wire.ReceiveWindow(stream)
        self._uploaded: deque[bytes] = deque()
        self._upload_ended = False
        self._changed = asyncio.Event()

    async def send(self, response: Message) -> None:
        await self.send_encoded(response.SerializeToString())

    async def send_encoded(self, *parts: bytes) -> None:
        """Sends one message."""
        while not self._sending.is_open:
            self._changed.clear()
            await self._changed.wait()
        self._sending.spend(*parts)
        self._write(wire.encode_header(wire.MESSAGE, self._stream, sum(map(len, parts))))
        for part in parts:
            self._write(part)

    async def receive(self) -> bytes | None:
        """Gives an upload's next request after the first, or None at its end."""
        while not self._uploaded:
            if self._upload_ended:
                return None
            self._changed.clear()
            await self._changed.wait()
        payload = self._uploaded.popleft()
        if credit := self._receiving.consume(payload):
            self._write(credit)
        return payload

    def deliver(self, frame: wire.Frame) -> None:
        if frame.kind == wire.MESSAGE:
            self._receiving.arrive(frame.payload)
            self._uploaded.append(frame.payload)
        elif frame.kind == wire.CREDIT:
            self._sending.credit(frame.payload)
        elif frame.kind == wire.END:
            self._upload_ended = True
        else:
            raise wire.ProtocolError(f"it sent a frame of kind {frame.kind} on an open stream")
        self._changed.set()


class Immediate(NamedTuple):
    """A method that never waits, and so is answered without the cost of a task."""

    request: type[Message]
    handle: Callable[[Any], Message]


class Waiting(NamedTuple):
    """A method that runs as a task. What it returns, if anything, is its last response."""

    request: type[Message]
    handle: Callable[[Any, Call], Coroutine[Any, Any, Message | None]]


Methods = dict[str, Immediate | Waiting]


async def ready(descriptor: int, *, to_write: bool = False) -> None:
    """Waits until a descriptor can be read, or written."""
    loop = asyncio.get_running_loop()
    event = asyncio.Event()
    (loop.add_writer if to_write else loop.add_reader)(descriptor, event.set)
    try:
        await event.wait()
    finally:
        (loop.remove_writer if to_write else loop.remove_reader)(descriptor)
