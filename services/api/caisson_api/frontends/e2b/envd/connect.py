"""Serves methods by the Connect protocol, with its JSON codec, which is all that the SDKs use."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any, TypeVar

from pydantic import ConfigDict
from pydantic.alias_generators import to_camel
from starlette.responses import JSONResponse

from caisson_api.frontends.e2b.envd import envelopes
from caisson_api.frontends.e2b.envd.sandbox import (
    SandboxGoneError,
    SandboxHandle,
    basic_user,
    by_token,
)
from caisson_api.frontends.e2b.errors import E2bError, message_of
from caisson_api.frontends.e2b.routes import E2bContext, Fields, Routes, parse_json
from caisson_api.http.exchange import JSON
from caisson_api.model.http_status import retry_headers
from caisson_lib.base.errors import CaissonError, Reason

Document = dict[str, Any]
_STREAM = "application/connect+json"
_MAX_KEEPALIVE_SECONDS = 50
# A client that reaches its own timeout first raises a transport error rather than the SDK's.
_EARLY_SECONDS, _EARLY_SHARE = 0.25, 0.1
_STATUSES = {
    "invalid_argument": 400,
    "failed_precondition": 400,
    "unauthenticated": 401,
    "permission_denied": 403,
    "not_found": 404,
    "already_exists": 409,
    "aborted": 409,
    "resource_exhausted": 429,
    "unavailable": 503,
    "deadline_exceeded": 504,
}
# The SDKs take `resource_exhausted` for a rate limit, and adapters then try again.
_NO_RATE_LIMITS = {Reason.DISK_FULL: "internal", Reason.LIMIT_EXCEEDED: "failed_precondition"}


class Message(Fields):
    """A request in protobuf's JSON form."""

    model_config = ConfigDict(
        alias_generator=to_camel, validate_by_name=True, val_json_bytes="base64"
    )


M = TypeVar("M", bound=Message)


class ConnectError(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.message = message


def _explain(error: ConnectError | E2bError | CaissonError) -> Document:
    if isinstance(error, ConnectError):
        code = error.code
    elif isinstance(error, E2bError):
        code = {401: "unauthenticated", 502: "unavailable"}.get(error.status, "invalid_argument")
    else:
        code = _NO_RATE_LIMITS.get(error.reason) or error.code.name.lower()
    return {
        "code": code,
        "message": error.message if isinstance(error, ConnectError) else message_of(error),
    }


def _number(ctx: E2bContext, header: str) -> int:
    text = ctx.request.headers.get(header, "0").strip()
    if not (text.isascii() and text.isdigit() and len(text) <= 10):
        raise E2bError(400, f"{header} must be a whole number of at most ten digits.")
    return int(text)


class Call:
    """One call, as its handler sees it."""

    def __init__(self, ctx: E2bContext, sandbox: SandboxHandle) -> None:
        self.router = ctx.router
        self.sandbox = sandbox
        self.timeout_ms = _number(ctx, "connect-timeout-ms")
        self._ctx = ctx
        self._exchange = ctx.exchange

    async def messages(self, kind: type[M]) -> AsyncIterator[M]:
        decoder = envelopes.Decoder()
        async for data in self._ctx.request.stream():
            for payload in decoder.feed(data):
                yield parse_json(kind, payload)
                await asyncio.sleep(0)
        decoder.finish()

    async def reply(self, kind: type[M], answer: "Pieces[M]") -> None:
        request = await self._ctx.body(kind)
        async with self._exchange.while_connected(), aclosing(answer(self, request)) as pieces:
            async for piece in pieces:
                await self._exchange.write(JSON, piece)
        await self._exchange.write(JSON, b"", more=False)

    async def reply_with_stream(self, kind: type[M], answer: "Stream[M]", ping: Document) -> None:
        request = await self._only_message(kind)
        asked = _number(self._ctx, "keepalive-ping-interval")
        seconds = min(asked or _MAX_KEEPALIVE_SECONDS, _MAX_KEEPALIVE_SECONDS)
        async with (
            self._exchange.while_connected(),
            # The SDKs expect the start event first.
            self._exchange.keeping_alive(_STREAM, envelopes.encode(ping), seconds, may_begin=False),
            aclosing(answer(self, request)) as responses,
        ):
            async for response in responses:
                await self.send(response)

    async def send(self, response: Document) -> None:
        await self._exchange.write(_STREAM, envelopes.encode(response))

    @asynccontextmanager
    async def within_deadline(self) -> AsyncIterator[None]:
        seconds = self.timeout_ms / 1000
        try:
            async with asyncio.timeout(
                seconds - min(_EARLY_SECONDS, seconds * _EARLY_SHARE) if seconds else None
            ):
                yield
        except TimeoutError:
            raise self.overdue() from None

    def overdue(self) -> ConnectError:
        return ConnectError("deadline_exceeded", "The time allowed has run out")

    async def _only_message(self, kind: type[M]) -> M:
        decoder = envelopes.Decoder()
        payloads = decoder.feed(await self._exchange.read_all())
        first, second = next(payloads, None), next(payloads, None)
        if first is None or second is not None:
            raise E2bError(400, "This method takes one whole message, in a Connect envelope.")
        decoder.finish()
        return parse_json(kind, first)


Unary = Callable[[Call, M], Awaitable[Document]]
Pieces = Callable[[Call, M], AsyncGenerator[bytes, None]]
Stream = Callable[[Call, M], AsyncGenerator[Document, None]]
_Work = Callable[[Call], Awaitable[None]]


async def _serve(media_type: str, work: _Work, ctx: E2bContext) -> None:
    exchange, headers, ending = ctx.exchange, ctx.request.headers, {}
    if headers.get("content-type", "").partition(";")[0].strip().lower() != media_type:
        raise E2bError(415, f"Caisson speaks only Connect's JSON. Send {media_type}.")
    try:
        call = Call(ctx, await by_token(ctx, basic_user(headers.get("authorization", ""))))
        async with call.within_deadline(), call.sandbox.translating():
            await work(call)
    except (ConnectError, E2bError, CaissonError) as error:
        # Until the reply has begun, a missing sandbox is an HTTP error rather than Connect's.
        if isinstance(error, SandboxGoneError) and not exchange.begun:
            raise
        ending["error"] = failure = _explain(error)
        if media_type == JSON:
            status = _STATUSES.get(failure["code"], 500)
            await exchange.respond(JSONResponse(failure, status, retry_headers(error)))
    if media_type == _STREAM:
        await exchange.write(_STREAM, envelopes.encode(ending, envelopes.END), more=False)


class Service:
    """Declares methods as routes. A request is refused or ended by raising."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.routes = Routes()

    def unary(self, method: str, kind: type[M]) -> Callable[[Unary[M]], None]:
        def declare(answer: Unary[M]) -> None:
            async def whole(call: Call, request: M) -> AsyncGenerator[bytes, None]:
                yield json.dumps(await answer(call, request)).encode()

            self.chunked_unary(method, kind)(whole)

        return declare

    def chunked_unary(self, method: str, kind: type[M]) -> Callable[[Pieces[M]], None]:
        """A unary method whose response may be too large to hold."""
        return lambda answer: self._add(method, JSON, lambda call: call.reply(kind, answer))

    def server_stream(
        self, method: str, kind: type[M], ping: Document
    ) -> Callable[[Stream[M]], None]:
        return lambda answer: self._add(
            method, _STREAM, lambda call: call.reply_with_stream(kind, answer, ping)
        )

    def client_stream(self, method: str) -> Callable[[_Work], None]:
        return lambda work: self._add(method, _STREAM, work)

    def _add(self, method: str, media_type: str, work: _Work) -> None:
        declare = self.routes.on("POST", f"/{self._name}/{method}", keyed=False)
        declare(partial(_serve, media_type, work))
