"""Takes the requests that are for sandboxes' ports, ahead of every route."""

from dataclasses import dataclass
from functools import partial

from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from caisson_api.auth.recheck import Check, current_recheck
from caisson_api.frontends.ports import headers, proxy
from caisson_api.frontends.ports.access import PortAccess
from caisson_api.http.exchange import Exchange
from caisson_api.model import links
from caisson_api.model.http_status import http_status
from caisson_api.model.port_target import PortTarget, target_of
from caisson_api.routing.router import Router
from caisson_api.routing.tunnel import open_tunnel
from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1.error_pb2 import ErrorReason

# Any other status could be taken for the guest's own.
_NOT_A_BAD_GATEWAY = (
    *(Reason.INVALID_ARGUMENT, Reason.PERMISSION_DENIED, Reason.LIMIT_EXCEEDED),
    *(Reason.INTERNAL, Reason.UNAVAILABLE, Reason.NOT_RESIDENT),
)


@dataclass(frozen=True)
class PortProxy:
    access: PortAccess
    router: Router
    domain: str
    others: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        try:
            target = target_of(exchange.request.headers, self.domain)
        except CaissonError as error:
            return await _refuse(exchange, error)
        if target is None:
            return await self.others(scope, receive, send)
        async with exchange.serving("ingress", "port", partial(_refuse, exchange)):
            return await self._serve(exchange, target)

    async def _serve(self, exchange: Exchange, target: PortTarget) -> None:
        request, scope = exchange.request, exchange.request.scope
        presented, rest = links.split_query(scope["query_string"].decode("latin-1"))
        if presented is not None:
            entry = await self._enter(target, presented, scope["raw_path"].decode("latin-1"), rest)
            return await exchange.respond(entry)
        ingress = await self.access.admit(request, target)
        # A connection ends once its port is made private, or its link expires or is revoked.
        again = partial(self.access.admit, request, target)
        current_recheck().checks.append(Check(again, Reason.PERMISSION_DENIED))
        fields = headers.for_guest(
            scope["headers"], target, ingress.host_header, self.access.scheme
        )
        head = proxy.request_head(scope, fields)
        async with open_tunnel(self.router, target.sandbox_id, target.port) as tunnel:
            return await proxy.forward(tunnel, target, head, exchange)

    async def _enter(self, target: PortTarget, presented: str, path: str, query: str) -> Response:
        """Moves a link's token from the URL to a cookie, before the guest is asked for anything."""
        seconds = await self.access.seconds_left(target, presented) if target.by_name else 0
        if not seconds:
            raise CaissonError(
                Reason.PERMISSION_DENIED,
                "This link has expired, or is not for this address. `caisson url` gives another.",
            )
        # To a browser, two slashes of either kind would begin another host.
        location = "/" + path.lstrip("/\\") + "?" * bool(query) + query
        cookie = links.cookie(presented, seconds, self.access.scheme)
        fields = {"location": location, "set-cookie": cookie, "cache-control": "no-store"}
        return Response(status_code=307, headers=fields)


async def _refuse(exchange: Exchange, error: CaissonError) -> None:
    """In a form that both native and E2B's clients read."""
    status = http_status(error) if error.reason in _NOT_A_BAD_GATEWAY else 502
    message = error.message
    if error.reason == Reason.SANDBOX_NOT_FOUND:
        message = f"The sandbox was not found. {message}"
    body = {"code": status, "reason": ErrorReason.Name(error.reason), "message": message}
    response = JSONResponse(body, status)
    response.raw_headers += headers.INERT
    await exchange.respond(response)
