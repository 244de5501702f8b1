"""One HTTP request and its reply, over ASGI."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import Message
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Send

from caisson_api.model.http_status import BodyTooLargeError, http_status, retry_headers
from caisson_lib.base.errors import CaissonError
from caisson_lib.observability.tracing import current_trace_id

log = logging.getLogger(__name__)

MAX_JSON_BYTES = 4 << 20
KEEP_ALIVE_SECONDS = 10.0
JSON = "application/json"
EVENTS = "text/event-stream"
BYTES = "application/octet-stream"
_HEADERS = [
    (b"cache-control", b"no-store"),
    # A guest's file must never be taken for a page of ours.
    (b"x-content-type-options", b"nosniff"),
    # Asks nginx not to hold a stream back.
    (b"x-accel-buffering", b"no"),
]


def to_json(message: Message) -> bytes:
    """On one line, as a server-sent event needs it."""
    document = json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    return json.dumps(document).encode()


async def read_json_body(request: Request) -> bytes:
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MAX_JSON_BYTES:
            raise BodyTooLargeError(MAX_JSON_BYTES)
    return bytes(body)


class Exchange:
    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive = receive
        self._send = send
        self._streaming = ""
        self._writing = asyncio.Lock()

    @property
    def begun(self) -> bool:
        return bool(self._streaming)

    async def read(self) -> tuple[bytes, bool]:
        """The next part of the body, and whether more follows."""
        event = await self._receive()
        if event["type"] == "http.disconnect":
            raise ClientDisconnect
        return event.get("body", b""), event.get("more_body", False)

    @asynccontextmanager
    async def while_connected(self) -> AsyncIterator[None]:
        """Cancels the block when the client goes. The body must have been read."""

        async def watch() -> None:
            await self._receive()
            connected.reschedule(0)

        try:
            async with asyncio.timeout(None) as connected:
                watcher = asyncio.create_task(watch())
                try:
                    yield
                finally:
                    watcher.cancel()
        except TimeoutError:
            if not connected.expired():
                raise
            raise ClientDisconnect from None

    async def reply(
        self, message: Message, status: int = 200, extra: Mapping[str, str] | None = None
    ) -> None:
        body = to_json(message)
        headers = [(b"content-length", b"%d" % len(body))]
        headers += [(name.encode(), value.encode()) for name, value in (extra or {}).items()]
        if status == 401:
            headers.append((b"www-authenticate", b"Bearer"))
        await self._start(status, JSON, headers)
        await self._send({"type": "http.response.body", "body": body})

    async def send_events(self, messages: AsyncIterator[Message]) -> None:
        events = (b"data: %b\n\n" % to_json(message) async for message in messages)
        await self.send_records(EVENTS, events, b": keep-alive\n\n", b"event: end\ndata: {}\n\n")

    async def send_records(
        self, kind: str, records: AsyncIterator[bytes], filler: bytes, last: bytes
    ) -> None:
        """`filler` goes between them now and then, to keep the connection alive."""

        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                await self.write(kind, filler)

        ticker = asyncio.create_task(keep_alive())
        try:
            async for record in records:
                await self.write(kind, record)
        finally:
            ticker.cancel()
        await self.write(kind, last, more=False)

    async def send_bytes(self, messages: AsyncIterator[Any]) -> None:
        async for message in messages:
            await self.write(BYTES, message.data)
        await self.write(BYTES, b"", more=False)

    async def fail(self, error: CaissonError) -> None:
        if not self._streaming:
            await self.reply(error.to_proto(), http_status(error), retry_headers(error))
        elif self._streaming == EVENTS:
            event = b"event: error\ndata: %b\n\n" % to_json(error.to_proto())
            await self.write(EVENTS, event, more=False)
        else:
            # The server closes an unfinished reply without its final chunk, which clients notice.
            log.warning("download cut short", extra={"error": error.message})

    async def write(self, kind: str, body: bytes, more: bool = True) -> None:
        """The status waits for the first write, so that an early failure can still set it."""
        async with self._writing:
            if not self._streaming:
                await self._start(200, kind, [])
                self._streaming = kind
            await self._send({"type": "http.response.body", "body": body, "more_body": more})

    async def _start(self, status: int, kind: str, headers: list[tuple[bytes, bytes]]) -> None:
        headers += [(b"content-type", kind.encode()), (b"x-trace-id", current_trace_id().encode())]
        await self._send(
            {"type": "http.response.start", "status": status, "headers": headers + _HEADERS}
        )
