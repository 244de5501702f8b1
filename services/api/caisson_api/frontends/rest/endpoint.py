"""Serves one RPC over HTTP."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from caisson_api.frontends.rest.exchange import Exchange
from caisson_api.frontends.rest.mapping import parse_request
from caisson_api.frontends.rest.websocket import serve_tunnel
from caisson_api.model.contract import Rpc
from caisson_api.routing.router import Relay
from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.observability.instrument import ABANDONED, ServedCall, outcome_of
from caisson_lib.rpc.serve import unexpected
from caisson_lib.rpc.validation import validate
from caisson_proto.api.v1.tunnel_pb2 import OpenTunnelRequest

_MAX_PART_BYTES = 1 << 20
_GATHERED_BYTES = 720 << 10
_FAST_PIECE_BYTES = 16 << 10


class Endpoint:
    def __init__(self, relay: Relay, rpc: Rpc) -> None:
        self._relay = relay
        self._rpc = rpc

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(receive, send)
        headers = Headers(scope=scope)
        with ServedCall("rest", self._rpc.name, headers) as call:
            try:
                await self._relay.admit(self._rpc, headers)
                await self._answer(scope, exchange)
                return
            except ClientDisconnect:
                call.outcome = ABANDONED
                return
            except CaissonError as raised:
                error = raised
            except Exception:
                error = unexpected(self._rpc.name)
            call.outcome = outcome_of(error)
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
        more, wanted = True, 0
        while more:
            part, more = await _gather(exchange, wanted)
            # Only the first goes at once, so that a bad path is refused early.
            wanted = _GATHERED_BYTES
            for start in range(0, len(part) or 1, _MAX_PART_BYTES):
                message.data = part[start : start + _MAX_PART_BYTES]
                message.last = not more and start + _MAX_PART_BYTES >= len(part)
                yield message
                message = self._rpc.request()


async def _gather(exchange: Exchange, wanted: int) -> tuple[bytes, bool]:
    """Joins the pieces of a fast sender, since a guest pays for each message."""
    pieces, size = [], 0
    while True:
        piece, more = await exchange.read()
        pieces.append(piece)
        size += len(piece)
        if not more or size >= wanted or len(piece) < _FAST_PIECE_BYTES:
            return b"".join(pieces), more


def _refuse_form(headers: Headers) -> None:
    """Its boundaries would end up in the file."""
    if headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise CaissonError(
            Reason.INVALID_ARGUMENT,
            "An upload's body is the bytes themselves, not a form. With curl, use `-T FILE`.",
        )
