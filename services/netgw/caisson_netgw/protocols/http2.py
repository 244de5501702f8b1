"""An HTTP/2 connection and its streams, for either end.

A stream's window reopens only as its bytes are passed on, so back-pressure runs from end to end.
The connection's window is kept wide, so that a stalled stream does not stall the others.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError
from h2.settings import SettingCodes, Settings

from caisson_netgw.io.fair_share import MAX_CHUNK, MIN_WINDOW, FairShare
from caisson_netgw.io.stream import Stream
from caisson_netgw.protocols import http2_heads
from caisson_netgw.protocols.http import Field, HttpRequest, HttpResponse
from caisson_netgw.protocols.http2_heads import Headers
from caisson_netgw.protocols.syntax import MAX_HEAD, BadMessage

MAX_STREAMS = 128
_CONNECTION_WINDOW = 1 << 30
_SLICE = 16 * 1024
_SLICE_SECONDS = 0.002
_MAX_WAITING_HEADS = 16
_KNOWN_SETTINGS = frozenset(SettingCodes)


class StreamReset(ConnectionError):
    def __init__(self, code: int) -> None:
        super().__init__("the stream was reset")
        self.code = code


class _H2Connection(H2Connection):
    # h2 would remember 65,536, which is megabytes for each connection.
    MAX_CLOSED_STREAMS = 512

    def _receive_settings_frame(self, frame: Any) -> tuple[list[Any], list[events.Event]]:
        """h2 would keep every unknown setting, and a header table of any size that is offered."""
        frame.settings = {
            code: value
            for code, value in frame.settings.items()
            if code in _KNOWN_SETTINGS
            and (code != SettingCodes.HEADER_TABLE_SIZE or value < self.encoder.header_table_size)
        }
        return super()._receive_settings_frame(frame)

    def _receive_goaway_frame(self, frame: Any) -> tuple[list[Any], list[events.Event]]:
        """h2 would refuse every later frame, but the streams under way are meant to finish."""
        event = events.ConnectionTerminated()
        event.last_stream_id = frame.last_stream_id
        return [], [event]


class Http2Connection:
    def __init__(self, transport: Stream, share: FairShare, *, client: bool) -> None:
        self.transport = transport
        self.share = share
        self.streams: dict[int, Http2Stream] = {}
        self.accepts_streams = True
        # Set once the peer's settings have come, or the connection has ended.
        self.settled = asyncio.Event()
        self.on_request: Callable[[int, Headers, bool], None] | None = None
        # Headers are validated by `http2_heads`, which costs a stream rather than the connection.
        self.h2 = _H2Connection(
            H2Configuration(client, validate_inbound_headers=False, validate_outbound_headers=False)
        )
        self.h2.local_settings = Settings(
            client,
            {
                SettingCodes.ENABLE_PUSH: 0,
                SettingCodes.INITIAL_WINDOW_SIZE: MIN_WINDOW,
                SettingCodes.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
                SettingCodes.MAX_HEADER_LIST_SIZE: MAX_HEAD,
            },
        )
        self.h2.initiate_connection()
        self._flush_due = False

    @property
    def has_room(self) -> bool:
        most = self.h2.remote_settings.max_concurrent_streams
        return self.accepts_streams and len(self.streams) < most

    async def run(self) -> None:
        """Reads until the connection ends."""
        loop = asyncio.get_running_loop()
        try:
            self._widen()
            self.flush()
            while data := await self.transport.read():
                pause_at = loop.time() + _SLICE_SECONDS
                for start in range(0, len(data), _SLICE):
                    for event in self.h2.receive_data(data[start : start + _SLICE]):
                        self._handle(event)
                    if loop.time() > pause_at:
                        await asyncio.sleep(0)
                        pause_at = loop.time() + _SLICE_SECONDS
                self._widen()
                self.flush()
                # More than one write of a body: the peer asks for replies that it does not read.
                if self.transport.backlog > 2 * MAX_CHUNK:
                    await self.transport.drain()
        except ProtocolError as error:
            self.flush()
            raise BadMessage(f"breaks HTTP/2 ({type(error).__name__})") from None
        finally:
            self.accepts_streams = False
            self.settled.set()
            for stream in list(self.streams.values()):
                stream.abort(ConnectionResetError("the connection ended"))

    def flush(self) -> None:
        self._flush_due = False
        if data := self.h2.data_to_send():
            # The reader hears of a broken connection, and so does the next writer that drains.
            with suppress(OSError):
                self.transport.send(data)

    def flush_soon(self) -> None:
        """Lets the frames of one pass of the loop share a write."""
        if not self._flush_due:
            self._flush_due = True
            asyncio.get_running_loop().call_soon(self.flush)

    def reset(self, stream_id: int, code: int) -> None:
        state = self.h2.streams.get(stream_id)
        if state and not state.closed:
            with suppress(ProtocolError):
                self.h2.reset_stream(stream_id, code)
            self.flush_soon()

    def _widen(self) -> None:
        window = self.h2.inbound_flow_control_window
        if window < _CONNECTION_WINDOW // 2:
            self.h2.increment_flow_control_window(_CONNECTION_WINDOW - window)

    def _handle(self, event: Any) -> None:
        if isinstance(event, events.RequestReceived):
            if self.on_request:
                self.on_request(event.stream_id, event.headers, bool(event.stream_ended))
        elif stream := self.streams.get(getattr(event, "stream_id", 0)):
            stream.handle(event)
        elif isinstance(event, events.RemoteSettingsChanged) or (
            isinstance(event, events.WindowUpdated) and not event.stream_id
        ):
            self.settled.set()
            for stream in self.streams.values():
                stream.writable.set()
        elif isinstance(event, events.ConnectionTerminated) and not self.on_request:
            self.accepts_streams = False
            for stream_id, stream in list(self.streams.items()):
                if stream_id > (event.last_stream_id or 0):
                    stream.abort(StreamReset(ErrorCodes.REFUSED_STREAM))


class Http2Stream:
    def __init__(self, connection: Http2Connection, stream_id: int) -> None:
        self.connection = connection
        self.id = stream_id
        self.trailers: list[Field] = []
        self.writable = asyncio.Event()
        self.on_abort: Callable[[], object] | None = None
        self._readable = asyncio.Event()
        self._heads: deque[tuple[Headers, bool]] = deque()
        self._data = bytearray()
        self._window = self._credit = MIN_WINDOW
        self._ended = False
        self._finished = False
        self._read_error: Exception | None = None
        self._write_error: OSError | None = None
        connection.streams[stream_id] = self

    @property
    def ready(self) -> bool:
        return bool(self._data) or self._ended

    def handle(self, event: Any) -> None:
        if isinstance(event, events.DataReceived):
            self._data += event.data
            self._credit -= event.flow_controlled_length
        elif isinstance(event, events.WindowUpdated):
            self.writable.set()
        elif isinstance(event, events.StreamEnded):
            self._ended = True
        elif isinstance(event, events.StreamReset):
            self.abort(StreamReset(event.error_code))
        elif isinstance(event, events.TrailersReceived):
            try:
                self.trailers = http2_heads.to_trailers(event.headers)
            except BadMessage as error:
                self.interrupt(error)
        elif isinstance(event, events.ResponseReceived):
            self._heads.append((event.headers, bool(event.stream_ended)))
        elif isinstance(event, events.InformationalResponseReceived) and (
            len(self._heads) < _MAX_WAITING_HEADS
        ):
            self._heads.append((event.headers, False))
        self._readable.set()

    def abort(self, error: OSError) -> None:
        """A message that arrived whole can still be read."""
        self._write_error = self._write_error or error
        self.writable.set()
        if not self._ended:
            self.interrupt(error)
        if self.on_abort:
            self.on_abort()

    def interrupt(self, error: Exception) -> None:
        self._read_error = self._read_error or error
        self._readable.set()

    def close(self, code: int) -> None:
        """Resets the stream with `code`, unless both ends have finished it."""
        self.on_abort = None
        del self.connection.streams[self.id]
        self.connection.reset(self.id, code)

    async def read(self) -> bytes:
        while not self._data:
            if self._read_error:
                raise self._read_error
            if self._ended:
                return b""
            self._reopen_window()
            self._readable.clear()
            await self._readable.wait()
        data = bytes(self._data[: self.connection.share.chunk])
        del self._data[: len(data)]
        self._reopen_window()
        return data

    def flush(self) -> None:
        self.connection.flush_soon()

    async def drain(self) -> None:
        self.connection.flush_soon()
        await self.connection.transport.drain()

    async def write(self, data: bytes) -> None:
        h2 = self.connection.h2
        at = 0
        while at < len(data):
            await self.connection.transport.drain()
            room = self._act(h2.local_flow_control_window)
            if room <= 0:
                self.connection.flush()
                self.writable.clear()
                await self.writable.wait()
                continue
            end = min(len(data), at + room)
            for start in range(at, end, size := h2.max_outbound_frame_size):
                self._act(h2.send_data, data[start : min(end, start + size)])
            if end - at >= _SLICE:
                self.connection.flush()
            else:
                self.connection.flush_soon()
            at = end

    async def finish(self, trailers: list[Field]) -> None:
        if not self._finished:
            if headers := http2_heads.from_fields(trailers):
                self._send_head(headers, last=True)
            else:
                self._act(self.connection.h2.end_stream)
                self._finished = True
        await self.drain()

    async def _next_head(self) -> tuple[Headers, bool]:
        while not self._heads:
            if self._read_error:
                raise self._read_error
            self._readable.clear()
            await self._readable.wait()
        return self._heads.popleft()

    def _send_head(self, headers: Headers, *, last: bool) -> None:
        self._act(self.connection.h2.send_headers, headers, last)
        self._finished = last

    def _act(self, action: Callable[..., Any], *arguments: object) -> Any:
        if self._write_error:
            raise self._write_error
        try:
            return action(self.id, *arguments)
        except ProtocolError:
            raise StreamReset(ErrorCodes.INTERNAL_ERROR) from None

    def _reopen_window(self) -> None:
        """Doubles it each time, up to the sandbox's share."""
        outstanding = self._credit + len(self._data)
        if outstanding < self._window // 2 and not self._ended and not self._write_error:
            self._window = min(2 * self._window, self.connection.share.window)
            if (more := self._window - outstanding) > 0:
                self._credit += more
                self._act(lambda id: self.connection.h2.increment_flow_control_window(more, id))
                self.connection.flush_soon()


class Http2Guest(Http2Stream):
    answered = False
    reusable = False

    def respond(self, response: HttpResponse) -> None:
        self.answered = response.status >= 200
        headers = http2_heads.from_response(response)
        self._send_head(headers, last=self.answered and not response.has_body)


class Http2Origin(Http2Stream):
    def __init__(self, connection: Http2Connection, scheme: bytes) -> None:
        super().__init__(connection, connection.h2.get_next_available_stream_id())
        self._scheme = scheme
        self._method = b""

    def send(self, request: HttpRequest) -> None:
        self._method = request.method
        self._send_head(http2_heads.from_request(request, self._scheme), last=not request.has_body)

    async def response(self) -> HttpResponse:
        headers, ended = await self._next_head()
        return http2_heads.to_response(headers, self._method, ended=ended)
