"""Serves one RPC over HTTP."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from starlette.types import Receive, Scope, Send

from caisson_api.auth.authenticator import Authenticator
from caisson_api.frontends.rest.mapping import parse_request
from caisson_api.frontends.rest.websocket import serve_tunnel
from caisson_api.http.exchange import Exchange
from caisson_api.model.rpcs import Rpc
from caisson_api.routing.router import Router
from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.rpc.validation import validate
from caisson_proto.api.v1.tunnel_pb2 import OpenTunnelRequest

_MAX_PART_BYTES = 1 << 20
_GATHERED_BYTES = 720 << 10
_FAST_PIECE_BYTES = 16 << 10
_NOT_A_FORM = "An upload's body is the bytes themselves, not a form. With curl, use `-T FILE`."


@dataclass(frozen=True)
class Endpoint:
    authenticator: Authenticator
    router: Router
    rpc: Rpc

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        async with exchange.serving("rest", self.rpc.name, exchange.fail):
            await self.authenticator.admit(self.rpc, exchange.request.headers)
            await self._answer(scope, exchange)

    async def _answer(self, scope: Scope, exchange: Exchange) -> None:
        rpc, router = self.rpc, self.router
        body = b"" if rpc.method.client_streaming else await exchange.read_all()
        request = parse_request(rpc, scope["path_params"], scope["query_string"], body)
        validate(request)
        if isinstance(request, OpenTunnelRequest):
            await serve_tunnel(router, request, scope)
            return
        if rpc.method.client_streaming:
            # A form's boundaries would end up in the file.
            media_type = exchange.request.headers.get("content-type", "").lower()
            if media_type.startswith("multipart/form-data"):
                raise CaissonError(Reason.INVALID_ARGUMENT, _NOT_A_FORM)
            async with aclosing(self._parts(request, exchange)) as parts:
                await exchange.reply(await router.client_stream(parts))
            return
        async with exchange.while_connected():
            if not rpc.method.server_streaming:
                await exchange.reply(await router.unary(request))
                return
            async with aclosing(router.server_stream(request, reattach=True)) as responses:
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
                message = self.rpc.request()


async def _gather(exchange: Exchange, wanted: int) -> tuple[bytes, bool]:
    """Joins the pieces of a fast sender, since a guest pays for each message."""
    pieces, size = [], 0
    while True:
        piece, more = await exchange.read()
        pieces.append(piece)
        size += len(piece)
        if not more or size >= wanted or len(piece) < _FAST_PIECE_BYTES:
            return b"".join(pieces), more
