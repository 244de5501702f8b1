"""Carries streams over one socket.

Every frame that a guest may send is one that the host has allowed: a message by its window, a
credit by an upload, an END by an OPEN. A cancelled stream stays open until its END for that
reason. So a guest can cause no more work or memory here than its callers ask for.
"""

import asyncio
from collections import deque
from typing import cast

from caisson_guest.rpc import wire
from caisson_lib.base.errors import CaissonError, Reason
from caisson_vmm.agent.channel import call_limits, replies

# Besides those that callers hold, there are cancelled ones that the guest has yet to end.
_MAX_OPEN = sum(call_limits.LIMITS.values()) + 4096
_FRAMES_PER_TURN = 64
# Senders wait long before this. Only credits for a guest that has stopped reading could reach it.
_MAX_WRITE_BUFFER = 2 * wire.MAX_HOST_PAYLOAD
_LAST_STREAM = 2**32 - 1


class Stream:
    def __init__(self) -> None:
        # Zero until it has been opened in the guest.
        self.number = 0
        self.sending = wire.SendWindow()
        self.receiving = wire.ReceiveWindow(0)
        self.arrived: deque[bytes] = deque()
        self.ended = False
        self.error: CaissonError | None = None
        self.changed = asyncio.Event()

    def end(self, error: CaissonError | None) -> None:
        self.ended, self.error = True, error
        self.changed.set()

    async def wait(self) -> None:
        self.changed.clear()
        await self.changed.wait()


class Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self.error: CaissonError | None = None
        self._decoder = wire.Decoder(wire.MAX_GUEST_PAYLOAD)
        # Those that a caller holds, and those that the guest has yet to end.
        self._held: dict[Stream, call_limits.CallSlots] = {}
        self._open: dict[int, Stream] = {}
        self._slots = {kind: call_limits.CallSlots(kind) for kind in call_limits.LIMITS}
        self._last_number = 0
        self._greeted = False
        self._writable = True
        self._backlogged = False

    async def acquire(self, kind: str) -> Stream:
        self._raise_if_closed()
        await self._slots[kind].acquire()
        stream = Stream()
        self._held[stream] = self._slots[kind]
        return stream

    def release(self, stream: Stream) -> None:
        self._held.pop(stream).release()
        stream.arrived.clear()
        if stream.number in self._open:
            self._write(wire.encode(wire.CANCEL, stream.number))
            if len(self._open) > _MAX_OPEN:
                self.fault("it has stopped answering")

    async def start(self, stream: Stream, method: str, request: bytes) -> None:
        _check_size(len(method) + 1 + len(request))
        while not self._writable and not self.error:
            await stream.wait()
        if self._last_number == _LAST_STREAM:
            self.close(CaissonError(Reason.UNAVAILABLE, "No stream ids are left. Try again."))
        self._raise_if_closed()
        # The greeting goes with the first call, so that the guest wakes once for both.
        greeting = b"" if self._last_number else wire.encode_hello()
        stream.number = self._last_number = self._last_number + 1
        stream.receiving = wire.ReceiveWindow(stream.number)
        self._open[stream.number] = stream
        self._write(greeting + wire.encode_open(stream.number, method, request))

    async def send(self, stream: Stream, payload: bytes) -> None:
        """Does nothing once the stream has ended."""
        _check_size(len(payload))
        while not stream.ended and not (self._writable and stream.sending.is_open):
            await stream.wait()
        if not stream.ended:
            stream.sending.spend(payload)
            self._write(wire.encode(wire.MESSAGE, stream.number, payload))

    def finish_sending(self, stream: Stream) -> None:
        if not stream.ended:
            self._write(wire.encode(wire.END, stream.number))

    async def receive(self, stream: Stream) -> bytes | None:
        """Gives the next message, or None after the last. What has arrived precedes any error."""
        while not stream.arrived:
            if stream.error:
                raise CaissonError(stream.error.reason, stream.error.message)
            if stream.ended:
                return None
            await stream.wait()
        payload = stream.arrived.popleft()
        if not stream.ended and (credit := stream.receiving.consume(payload)):
            self._write(credit)
        return payload

    def fault(self, problem: object) -> CaissonError:
        error = CaissonError(
            Reason.GUEST_FAULT,
            f"The sandbox's agent broke the protocol: {problem}. "
            "If this lasts, roll the sandbox back or delete it.",
        )
        self.close(error)
        return error

    def close(self, error: CaissonError) -> None:
        if self.error:
            return
        self.error = error
        self._transport.abort()
        self._open.clear()
        for stream in self._held:
            if not stream.ended:
                stream.end(error)
        # Each waiting call then fails to start, and passes its slot on to the next.
        for each in self._slots.values():
            each.release()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close(
            CaissonError(
                Reason.GUEST_FAULT,
                "The sandbox's agent closed its connection. Try again; if this lasts, "
                "inspect the sandbox.",
            )
        )

    def pause_writing(self) -> None:
        self._writable = False

    def resume_writing(self) -> None:
        self._writable = True
        # New calls first: at a sandbox's network limit, uploads would keep a ping out for good.
        for stream in sorted(self._held, key=lambda each: each.number > 0):
            stream.changed.set()

    def data_received(self, data: bytes) -> None:
        self._decoder.feed(data)
        if not self._backlogged:
            self._take_turn()

    def _take_turn(self) -> None:
        """Handles a few frames, and leaves the rest until all else on the loop has had a turn."""
        if self.error:
            return
        try:
            for _ in range(_FRAMES_PER_TURN):
                frame = self._decoder.next_frame()
                if frame is None:
                    if self._backlogged:
                        self._backlogged = False
                        self._transport.resume_reading()
                    return
                self._handle(frame)
        except wire.ProtocolError as problem:
            self.fault(problem)
            return
        if not self._backlogged:
            self._backlogged = True
            self._transport.pause_reading()
        asyncio.get_running_loop().call_soon(self._take_turn)

    def _handle(self, frame: wire.Frame) -> None:
        if not self._greeted:
            if (version := wire.parse_hello(frame)) != wire.VERSION:
                raise wire.ProtocolError(f"it speaks version {version}, from a newer Caisson")
            self._greeted = True
            return
        stream = self._open.get(frame.stream)
        if stream is None:
            raise wire.ProtocolError("it sent a frame on a stream that is not open")
        if frame.kind == wire.MESSAGE:
            stream.receiving.arrive(frame.payload)
            if stream in self._held:
                stream.arrived.append(frame.payload)
        elif frame.kind == wire.CREDIT:
            stream.sending.credit(frame.payload)
        elif frame.kind == wire.END:
            stream.end(replies.parse_error(frame.payload) if frame.payload else None)
            del self._open[frame.stream]
        else:
            raise wire.ProtocolError(f"it sent a frame of kind {frame.kind}, which is the host's")
        stream.changed.set()

    def _write(self, data: bytes) -> None:
        if self.error or self._transport.is_closing():
            return
        self._transport.write(data)
        if not self._writable and self._transport.get_write_buffer_size() > _MAX_WRITE_BUFFER:
            self.fault("it has stopped reading")

    def _raise_if_closed(self) -> None:
        if self.error:
            raise CaissonError(self.error.reason, self.error.message)


def _check_size(size: int) -> None:
    if size > wire.MAX_HOST_PAYLOAD:
        raise CaissonError(
            Reason.LIMIT_EXCEEDED,
            f"A request to a sandbox may have {wire.MAX_HOST_PAYLOAD} bytes, and this has {size}. "
            "Pass large input on stdin or in a file.",
        )
