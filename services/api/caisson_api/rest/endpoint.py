"""Serves one RPC over HTTP."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from opentelemetry.trace import SpanKind, StatusCode
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from caisson_api.core.contract import Rpc
from caisson_api.core.relay import Relay
from caisson_api.rest.exchange import Exchange
from caisson_api.rest.mapping import parse_request
from caisson_api.rest.websocket import serve_tunnel
from caisson_lib.errors import CaissonError, Reason
from caisson_lib.serve import unexpected
from caisson_lib.tracing import PROPAGATOR, TRACER
from caisson_lib.validation import validate
from caisson_proto.api.v1.tunnel_pb2 import OpenTunnelRequest

_MAX_PART_BYTES = 1 << 20


class Endpoint:
    def __init__(self, relay: Relay, rpc: Rpc) -> None:
        self._relay = relay
        self._rpc = rpc

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(receive, send)
        headers = Headers(scope=scope)
        with TRACER.start_as_current_span(
            self._rpc.name, PROPAGATOR.extract(headers), SpanKind.SERVER, record_exception=False
        ) as span:
            try:
                await self._relay.admit(self._rpc, headers)
                await self._answer(scope, exchange)
                return
            except ClientDisconnect:
                return
            except CaissonError as raised:
                error = raised
            except Exception:
                error = unexpected(self._rpc.name)
            span.set_status(StatusCode.ERROR, error.code.name)
            await exchange.fail(error)

    async def _answer(self, scope: Scope, exchange: Exchange) -> None:
        rpc, relay = self._rpc, self._relay
        body = b"" if rpc.method.client_streaming else await exchange.read_all()
        request = parse_request(rpc, scope["path_params"], scope["query_string"], body)
        validate(request)
        if isinstance(request, OpenTunnelRequest):
            await serve_tunnel(relay, request, scope)
            return
        if rpc.method.client_streaming:
            _refuse_form(Headers(scope=scope))
            async with aclosing(self._parts(request, exchange)) as parts:
                await exchange.reply(await relay.upload(rpc, parts))
            return
        async with exchange.while_connected():
            if not rpc.method.server_streaming:
                await exchange.reply(await relay.call(rpc, request))
                return
            async with aclosing(relay.stream(rpc, request)) as responses:
                if rpc.route.raw_body:
                    await exchange.send_bytes(responses)
                else:
                    await exchange.send_events(responses)

    async def _parts(self, message: Any, exchange: Exchange) -> AsyncGenerator[Any, None]:
        """The body as messages. `last` is set only once its real end has been read."""
        more = True
        while more:
            part, more = await exchange.read()
            for start in range(0, len(part) or 1, _MAX_PART_BYTES):
                message.data = part[start : start + _MAX_PART_BYTES]
                message.last = not more and start + _MAX_PART_BYTES >= len(part)
                yield message
                message = self._rpc.request()


def _refuse_form(headers: Headers) -> None:
    """Its boundaries would end up in the file."""
    if headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise CaissonError(
            Reason.INVALID_ARGUMENT,
            "An upload's body is the bytes themselves, not a form. With curl, use `-T FILE`.",
        )
