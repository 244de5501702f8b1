"""One HTTP request and its reply, over ASGI."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, MutableMapping
from contextlib import asynccontextmanager
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import Message
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from caisson_api.model.http_status import BodyTooLargeError, http_status, retry_headers
from caisson_lib.base.errors import CaissonError
from caisson_lib.observability.instrument import ABANDONED, ServedCall, outcome_of
from caisson_lib.observability.tracing import current_trace_id
from caisson_lib.rpc.serve import unexpected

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


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.request = Request(scope, receive)
        self.begun = False
        self._send = send
        self._streaming = ""
        self._writing = asyncio.Lock()

    @asynccontextmanager
    async def serving(
        self, protocol: str, name: str, fail: Callable[[CaissonError], Awaitable[None]]
    ) -> AsyncIterator[ServedCall]:
        """Traces and counts the request, and has `fail` answer whatever the block raises."""
        with ServedCall(protocol, name, self.request.headers) as call:
            try:
                yield call
            except ClientDisconnect:
                call.outcome = ABANDONED
            except Exception as raised:
                error = raised if isinstance(raised, CaissonError) else unexpected(name)
                call.outcome = outcome_of(error)
                await fail(error)

    async def send(self, message: MutableMapping[str, Any]) -> None:
        self.begun = True
        await self._send(message)

    async def respond(self, response: Response) -> None:
        """Unless a reply has begun. The server then cuts that one short, which clients notice."""
        if not self.begun:
            await response(self.request.scope, self.request.receive, self.send)

    async def read_all(self) -> bytes:
        body = bytearray()
        async for part in self.request.stream():
            body += part
            if len(body) > MAX_JSON_BYTES:
                raise BodyTooLargeError(MAX_JSON_BYTES)
        return bytes(body)

    async def read(self) -> tuple[bytes, bool]:
        """The next part of the body, and whether more follows."""
        event = await self.request.receive()
        if event["type"] == "http.disconnect":
            raise ClientDisconnect
        return event.get("body", b""), event.get("more_body", False)

    @asynccontextmanager
    async def while_connected(self) -> AsyncIterator[None]:
        """Cancels the block when the client goes. The body must have been read."""

        async def watch() -> None:
            await self.request.receive()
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
        await self.send({"type": "http.response.body", "body": body})

    async def send_events(self, messages: AsyncIterator[Message]) -> None:
        async with self.keeping_alive(EVENTS, b": keep-alive\n\n"):
            async for message in messages:
                await self.write(EVENTS, b"data: %b\n\n" % to_json(message))
        await self.write(EVENTS, b"event: end\ndata: {}\n\n", more=False)

    @asynccontextmanager
    async def keeping_alive(
        self, kind: str, filler: bytes, seconds: float = 0, may_begin: bool = True
    ) -> AsyncIterator[None]:
        """Writes `filler` now and then while the block lasts."""

        async def tick() -> None:
            while True:
                await asyncio.sleep(seconds or KEEP_ALIVE_SECONDS)
                if may_begin or self.begun:
                    await self.write(kind, filler)

        ticker = asyncio.create_task(tick())
        try:
            yield
        finally:
            ticker.cancel()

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
            await self.send({"type": "http.response.body", "body": body, "more_body": more})

    async def _start(self, status: int, kind: str, headers: list[tuple[bytes, bytes]]) -> None:
        headers += [(b"content-type", kind.encode()), (b"x-trace-id", current_trace_id().encode())]
        await self.send(
            {"type": "http.response.start", "status": status, "headers": headers + _HEADERS}
        )
