"""Unary calls both ways on one link, through gRPC's generated stubs.

gRPC itself needs threads and sockets of its own, which a proxy may not have, and cannot pass
descriptors. Here a message's field `descriptors` does, and whoever gets the message owns them.
"""

import asyncio
import itertools
import logging
import socket
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, cast

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from caisson_lib.base.errors import CaissonError, Reason
from caisson_netgw.link.frame_socket import FrameSocket, close_all
from caisson_netgw.link.frames import MAX_BODY, BadFrame, Frame, Kind
from caisson_proto.api.v1.error_pb2 import Error

log = logging.getLogger(__name__)

# The peer is not read while its open calls hold more than this. Each counts for a little at least.
_MAX_HELD = 64 << 20
_CALL_COST = 4 << 10
# A proxy keeps below that, or a slow store would leave its answers unread, and get it killed.
_LARGE_CALL = 64 << 10
_MAX_LARGE_CALLS = 30


class Handler(NamedTuple):
    parse: Callable[[bytes], Any]
    # Gives the response, or an awaitable of it. A plain function runs before the next call is read.
    run: Callable[[Any], Any]


def path_of(method: MethodDescriptor) -> str:
    return f"/{method.containing_service.full_name}/{method.name}"


def handler(method: MethodDescriptor, run: Callable[[Any], Any]) -> tuple[bytes, Handler]:
    return path_of(method).encode(), Handler(GetMessageClass(method.input_type).FromString, run)


def unawaited(call: Awaitable[object]) -> None:
    """For a call on a link whose failure changes nothing. It is sent already."""
    asyncio.ensure_future(call).add_done_callback(lambda done: done.cancelled() or done.exception())


class Link:
    def __init__(self, connected: socket.socket, *, trusts_peer: bool) -> None:
        self.handlers: Mapping[bytes, Handler] = {}
        self.closed = asyncio.Event()
        # For generated stubs.
        self.channel = cast(grpc.aio.Channel, self)
        self._socket = FrameSocket(
            connected, self._receive, self._ended, takes_descriptors=trusts_peer
        )
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count()
        self._awaited: dict[int, tuple[asyncio.Future[Any], Callable[[bytes], Any]]] = {}
        self._running: dict[int, asyncio.Future[Any]] = {}
        self._held = 0
        self._large_calls = asyncio.Semaphore(_MAX_LARGE_CALLS) if trusts_peer else None

    def close(self) -> None:
        self._socket.close()

    def unary_unary(self, path: str, response_deserializer: Any, **_: Any) -> Callable[..., Any]:
        return partial(self._call, path.encode(), response_deserializer)

    def _no_streams(self, *_: Any, **__: Any) -> None:
        """A stub asks for each of its methods when it is made."""

    unary_stream = stream_unary = stream_stream = _no_streams

    def _call(
        self, method: bytes, parse: Any, request: Any, *, timeout: float | None = None
    ) -> asyncio.Future[Any]:
        answer, number = self._loop.create_future(), next(self._numbers)
        self._awaited[number] = answer, parse
        answer.add_done_callback(partial(self._forget, number))
        if timeout is not None:
            late = CaissonError(Reason.DEADLINE_EXCEEDED, "The gateway did not answer in time.")
            timer = self._loop.call_later(timeout, _fail, answer, late)
            answer.add_done_callback(lambda _: timer.cancel())

        def send() -> None:
            try:
                self._send(number, Kind.CALL, request, method)
            except CaissonError as error:
                _fail(answer, error)
            if self._socket.closed:
                _fail(answer, _gone())

        if self._large_calls and request.ByteSize() > _LARGE_CALL:
            unawaited(_in_turn(self._large_calls, send, answer))
        else:
            send()
        return answer

    def _forget(self, number: int, _: object) -> None:
        if self._awaited.pop(number, None):
            self._socket.send(Frame(number, Kind.CANCEL))

    def _send(self, number: int, kind: Kind, message: Any, method: bytes = b"") -> None:
        body, descriptors = message.SerializeToString(), getattr(message, "descriptors", ())
        if len(body) > MAX_BODY:
            close_all(descriptors)
            raise CaissonError(Reason.LIMIT_EXCEEDED, "A message in the gateway is over 4 MiB.")
        self._socket.send(Frame(number, kind, body, method, len(descriptors)), descriptors)

    def _receive(self, frame: Frame, descriptors: list[int]) -> None:
        try:
            if frame.kind == Kind.CALL:
                self._serve(frame, descriptors)
            elif frame.kind == Kind.CANCEL:
                if running := self._running.get(frame.number):
                    running.cancel()
            else:
                self._take_answer(frame, descriptors)
        except DecodeError:
            raise BadFrame("a message is malformed") from None

    def _take_answer(self, frame: Frame, descriptors: list[int]) -> None:
        if frame.number not in self._awaited or self._awaited[frame.number][0].done():
            return close_all(descriptors)
        answer, parse = self._awaited[frame.number]
        if frame.kind == Kind.ERROR:
            error = Error.FromString(frame.body)
            _fail(answer, CaissonError(error.reason, error.message, error.retry_after_seconds))
        else:
            answer.set_result(_with_descriptors(parse(frame.body), descriptors))
        del self._awaited[frame.number]
        return None

    def _serve(self, frame: Frame, descriptors: list[int]) -> None:
        if frame.number in self._running:
            raise BadFrame("a call's number is in use")
        served = self.handlers.get(frame.method, _REFUSED)
        request = _with_descriptors(served.parse(frame.body), descriptors)
        try:
            response = served.run(request)
            if not hasattr(response, "__await__"):
                return self._send(frame.number, Kind.ANSWER, response)
        except Exception as error:
            return self._send_error(frame.number, error)
        running = self._running[frame.number] = asyncio.ensure_future(response)
        running.add_done_callback(partial(self._answer, frame.number, len(frame.body)))
        return self._hold(len(frame.body) + _CALL_COST)

    def _answer(self, number: int, size: int, running: asyncio.Future[Any]) -> None:
        del self._running[number]
        self._hold(-size - _CALL_COST)
        if not running.cancelled():
            try:
                self._send(number, Kind.ANSWER, running.result())
            except Exception as error:
                self._send_error(number, error)

    def _send_error(self, number: int, error: Exception) -> None:
        if not isinstance(error, CaissonError):
            log.error("call failed", exc_info=error)
            error = CaissonError(Reason.INTERNAL, "Internal error. See netgw's log.")
        self._send(number, Kind.ERROR, error.to_proto())

    def _hold(self, size: int) -> None:
        self._held += size
        self._socket.set_reading(self._held <= _MAX_HELD)

    def _ended(self) -> None:
        self.closed.set()
        for answer, _ in self._awaited.values():
            _fail(answer, _gone())
        for running in self._running.values():
            running.cancel()


async def _in_turn(
    turns: asyncio.Semaphore, send: Callable[[], None], answer: asyncio.Future[Any]
) -> None:
    async with turns:
        if not answer.done():
            send()
            await asyncio.wait([answer])


def _with_descriptors(message: Any, descriptors: list[int]) -> Any:
    if hasattr(message, "descriptors"):
        message.descriptors[:] = descriptors
    return message


def _fail(answer: asyncio.Future[Any], error: CaissonError) -> None:
    if not answer.done():
        answer.set_exception(error)


def _gone() -> CaissonError:
    return CaissonError(Reason.UNAVAILABLE, "A process of the gateway has ended. Try again.")


def _refuse(_: object) -> None:
    raise CaissonError(Reason.PERMISSION_DENIED, "A proxy may not make this call.")


_REFUSED = Handler(bytes, _refuse)
