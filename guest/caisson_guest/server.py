"""Serves the host's connection.

It uses the socket directly: asyncio's transports take several turns of the loop and a dozen system
calls to set up, and a restored VM's first reply is on the path of every create.
"""

import asyncio
import logging
import socket
from collections import deque
from itertools import islice

from google.protobuf.message import DecodeError, Message

from caisson_guest import errors, wire
from caisson_guest.calls import Call, Immediate, Methods, Waiting
from caisson_guest.errors import AgentError

log = logging.getLogger(__name__)
_READ_BYTES = 64 * 1024
# The kernel's limit on the buffers of one sendmsg.
_IOV_MAX = 1024


class Server:
    """Accepts connections from one address. Each replaces the one before, and ends its calls."""

    def __init__(self, listener: socket.socket, host_address: str, methods: Methods) -> None:
        self._listener = listener
        self._host_address = host_address
        self._methods = methods
        self._connection: Connection | None = None
        listener.setblocking(False)
        # Accepted sockets inherit this.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        asyncio.get_running_loop().add_reader(listener.fileno(), self._accept)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._listener.fileno())
        if self._connection:
            self._connection.close()

    def _accept(self) -> None:
        try:
            connected, (address, _) = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        if address != self._host_address:
            connected.close()
            return
        if self._connection:
            self._connection.close()
        self._connection = Connection(connected, self._methods)


class Connection:
    def __init__(self, connected: socket.socket, methods: Methods) -> None:
        self._socket = connected
        self._methods = methods
        self._loop = asyncio.get_running_loop()
        self._decoder = wire.Decoder(wire.MAX_HOST_PAYLOAD)
        self._calls: dict[int, tuple[Call, asyncio.Task[None]]] = {}
        # The streams' windows bound this.
        self._outgoing: deque[bytes | memoryview] = deque()
        self._flush_due = False
        self._awaiting_room = False
        self._greeted = False
        self._closed = False
        self._wanted = _READ_BYTES
        self._low_water = 1
        self._loop.add_reader(connected.fileno(), self._read)
        self._read()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._loop.remove_reader(self._socket.fileno())
        self._loop.remove_writer(self._socket.fileno())
        self._socket.close()
        self._outgoing.clear()
        for _, task in self._calls.values():
            task.cancel()

    def _read(self) -> None:
        try:
            data = self._socket.recv(self._wanted, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.close()
            return
        self._decoder.feed(data)
        self._flush_due = True
        try:
            while frame := self._decoder.next_frame():
                self._handle(frame)
        except wire.ProtocolError as error:
            log.error("dropping the host's connection: %s", error)
            self.close()
            return
        self._plan_read(after_bulk=len(data) > _READ_BYTES)
        self._flush()

    def _plan_read(self, after_bulk: bool) -> None:
        """Has an upload's payloads read whole and alone, so that none is copied again."""
        missing = self._decoder.missing
        is_bulk = missing > _READ_BYTES
        self._wanted = missing if is_bulk else wire.HEADER_BYTES if after_bulk else _READ_BYTES
        # The kernel wakes the reader sooner if its buffer fills, or the peer closes.
        if (low_water := missing if is_bulk else 1) != self._low_water:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, low_water)
            self._low_water = low_water

    def _handle(self, frame: wire.Frame) -> None:
        if not self._greeted:
            wire.parse_hello(frame)
            self._greeted = True
            self._write(wire.encode_hello())
        elif frame.kind == wire.OPEN:
            self._open(frame.stream, *wire.parse_open(frame.payload))
        # Otherwise the call has ended, and the host had yet to hear of it.
        elif frame.stream in self._calls:
            call, task = self._calls[frame.stream]
            if frame.kind == wire.CANCEL:
                task.cancel()
            else:
                call.deliver(frame)

    def _open(self, stream: int, name: str, payload: bytes) -> None:
        try:
            method = self._methods.get(name)
            if method is None:
                raise AgentError(
                    errors.WRONG_STATE,
                    f"This sandbox was started by an older Caisson, which lacks {name}. "
                    "Create a new sandbox.",
                )
            request = method.request.FromString(payload)
            if isinstance(method, Immediate):
                response = method.handle(request).SerializeToString()
                self._write(wire.encode(wire.MESSAGE, stream, response))
                self._end(stream, None)
                return
        except Exception as error:
            self._end(stream, error)
            return
        call = Call(stream, self._write)
        task = self._loop.create_task(self._run(stream, method, request, call))
        # A task may be cancelled before it has begun, or count as cancelled after it has answered.
        task.add_done_callback(lambda _: self._finish(stream, None))
        self._calls[stream] = call, task

    async def _run(self, stream: int, method: Waiting, request: Message, call: Call) -> None:
        try:
            if (response := await method.handle(request, call)) is not None:
                await call.send(response)
        except Exception as error:
            self._finish(stream, error)
        else:
            self._finish(stream, None)

    def _finish(self, stream: int, error: Exception | None) -> None:
        if self._calls.pop(stream, None):
            self._end(stream, error)

    def _end(self, stream: int, error: Exception | None) -> None:
        payload = _explain(error).to_proto().SerializeToString() if error else b""
        self._write(wire.encode(wire.END, stream, payload))

    def _write(self, data: bytes) -> None:
        if self._closed or not data:
            return
        self._outgoing.append(data)
        if not self._flush_due and not self._awaiting_room:
            self._flush_due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_due = False
        if not self._outgoing:
            return
        flags = socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL
        try:
            sent = self._socket.sendmsg(list(islice(self._outgoing, _IOV_MAX)), (), flags)
        except BlockingIOError:
            sent = 0
        except OSError:
            self.close()
            return
        while sent > 0:
            first = self._outgoing.popleft()
            if sent < len(first):
                self._outgoing.appendleft(memoryview(first)[sent:])
            sent -= len(first)
        if self._outgoing and not self._awaiting_room:
            self._loop.add_writer(self._socket.fileno(), self._flush)
        elif self._awaiting_room and not self._outgoing:
            self._loop.remove_writer(self._socket.fileno())
        self._awaiting_room = bool(self._outgoing)


def _explain(error: Exception) -> AgentError:
    if isinstance(error, AgentError):
        return error
    if isinstance(error, DecodeError):
        return AgentError(errors.INVALID_ARGUMENT, "The request is malformed.")
    if isinstance(error, MemoryError):
        return AgentError(errors.LIMIT_EXCEEDED, "The sandbox is out of memory. Use a larger one.")
    log.error("a call failed", exc_info=error)
    return AgentError(errors.INTERNAL, f"The sandbox's agent failed: {error!r}")
