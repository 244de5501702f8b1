"""Serves the host's connection.

It uses the socket directly: asyncio's transports take several turns of the loop and a dozen system
calls to set up, and a restored VM's first reply is on the path of every create.
"""

import asyncio
import logging
import socket

from google.protobuf.message import DecodeError, Message

from caisson_guest.model import errors
from caisson_guest.model.errors import AgentError
from caisson_guest.rpc import wire
from caisson_guest.rpc.calls import AsyncMethod, Call, Methods, SyncMethod
from caisson_guest.rpc.send_queue import SendQueue

log = logging.getLogger(__name__)
_READ_BYTES = 64 * 1024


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
        self._send_queue = SendQueue(connected, self.close)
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
        self._send_queue.close()
        self._socket.close()
        for stream in self._calls:
            self._cancel(stream)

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
        self._send_queue.hold()
        try:
            while frame := self._decoder.next_frame():
                self._handle(frame)
        except wire.ProtocolError as error:
            log.error("dropping the host's connection: %s", error)
            self.close()
            return
        self._plan_read(after_bulk=len(data) > _READ_BYTES)
        self._send_queue.flush()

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
            self._send_queue.write(wire.encode_hello())
        elif frame.kind == wire.OPEN:
            self._open(frame.stream, *wire.parse_open(frame.payload))
        # Otherwise the call has ended, and the host had yet to hear of it.
        elif frame.stream in self._calls:
            if frame.kind == wire.CANCEL:
                self._cancel(frame.stream)
            else:
                call, _ = self._calls[frame.stream]
                call.deliver(frame)

    def _cancel(self, stream: int) -> None:
        call, task = self._calls[stream]
        call.cancelled = True
        task.cancel()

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
            if isinstance(method, SyncMethod):
                response = method.handle(request).SerializeToString()
                self._send_queue.write(wire.encode(wire.MESSAGE, stream, response))
                self._end(stream, None)
                return
        except Exception as error:
            self._end(stream, error)
            return
        call = Call(stream, self._send_queue.write)
        task = self._loop.create_task(self._run(stream, method, request, call))
        # A task may be cancelled before it has begun, or count as cancelled after it has answered.
        task.add_done_callback(lambda _: self._finish(stream, None))
        self._calls[stream] = call, task

    async def _run(self, stream: int, method: AsyncMethod, request: Message, call: Call) -> None:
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
        self._send_queue.write(wire.encode(wire.END, stream, payload))


def _explain(error: Exception) -> AgentError:
    if isinstance(error, AgentError):
        return error
    if isinstance(error, DecodeError):
        return AgentError(errors.INVALID_ARGUMENT, "The request is malformed.")
    if isinstance(error, MemoryError):
        message = f"The sandbox is out of memory. Give it more with {errors.MORE_MEMORY}."
        return AgentError(errors.LIMIT_EXCEEDED, message)
    log.error("a call failed", exc_info=error)
    return AgentError(errors.INTERNAL, f"The sandbox's agent failed: {error!r}")
