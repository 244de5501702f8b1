"""Takes the requests that are for sandboxes' ports, ahead of every route."""

from functools import partial

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from caisson_api.auth.recheck import Check, current_recheck
from caisson_api.frontends.ports import headers, proxy
from caisson_api.frontends.ports.access import PortAccess
from caisson_api.model import links
from caisson_api.model.http_status import http_status
from caisson_api.model.port_target import Target, target_of
from caisson_api.routing.router import Router
from caisson_api.routing.tunnel import open_tunnel
from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.observability.instrument import ABANDONED, ServedCall, outcome_of
from caisson_lib.rpc.serve import unexpected
from caisson_lib.settings.api import ApiSettings
from caisson_proto.api.v1.error_pb2 import ErrorReason

# Any other status could be taken for the guest's own.
_NOT_A_BAD_GATEWAY = (
    *(Reason.INVALID_ARGUMENT, Reason.PERMISSION_DENIED, Reason.LIMIT_EXCEEDED),
    *(Reason.INTERNAL, Reason.UNAVAILABLE, Reason.NOT_RESIDENT),
)


class PortProxy:
    def __init__(
        self, access: PortAccess, router: Router, settings: ApiSettings, others: ASGIApp
    ) -> None:
        self._router = router
        self._scheme, self._domain = settings.ingress.scheme, str(settings.ingress.hostname)
        self._others = others
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            target = target_of(request.headers, self._domain)
        except CaissonError as error:
            return await _refusal(error)(scope, receive, send)
        if target is None:
            return await self._others(scope, receive, send)
        answering = False

        async def watched(message: Message) -> None:
            nonlocal answering
            answering = True
            await send(message)

        with ServedCall("ingress", "port", request.headers) as call:
            try:
                return await self._serve(request, target, watched)
            except ClientDisconnect:
                call.outcome = ABANDONED
                return None
            except Exception as error:
                failure = error if isinstance(error, CaissonError) else unexpected("ingress")
            call.outcome = outcome_of(failure)
        # Otherwise the server cuts the unfinished reply, which clients notice.
        return None if answering else await _refusal(failure)(scope, receive, send)

    async def _serve(self, request: Request, target: Target, send: Send) -> None:
        scope, receive = request.scope, request.receive
        presented, rest = links.split_query(scope["query_string"].decode("latin-1"))
        if presented is not None:
            entry = await self._enter(target, presented, scope["raw_path"].decode("latin-1"), rest)
            return await entry(scope, receive, send)
        ingress = await self._access.admit(request, target)
        # A connection ends once its port is made private, or its link expires or is revoked.
        again = partial(self._access.admit, request, target)
        current_recheck().checks.append(Check(again, Reason.PERMISSION_DENIED))
        fields = headers.for_guest(scope["headers"], target, ingress.host_header, self._scheme)
        head = proxy.request_head(scope, fields)
        async with open_tunnel(self._router, target.sandbox_id, target.port) as tunnel:
            return await proxy.exchange(tunnel, target, head, scope, receive, send)

    async def _enter(self, target: Target, presented: str, path: str, query: str) -> Response:
        """Moves a link's token from the URL to a cookie, before the guest is asked for anything."""
        seconds = await self._access.seconds_left(target, presented) if target.by_name else 0
        if not seconds:
            raise CaissonError(
                Reason.PERMISSION_DENIED,
                "This link has expired, or is not for this address. `caisson url` gives another.",
            )
        # To a browser, two slashes of either kind would begin another host.
        location = "/" + path.lstrip("/\\") + "?" * bool(query) + query
        cookie = links.cookie(presented, seconds, self._scheme)
        fields = {"location": location, "set-cookie": cookie, "cache-control": "no-store"}
        return Response(status_code=307, headers=fields)


def _refusal(error: CaissonError) -> Response:
    """In a form that both native and E2B's clients read."""
    status = http_status(error) if error.reason in _NOT_A_BAD_GATEWAY else 502
    message = error.message
    if error.reason == Reason.SANDBOX_NOT_FOUND:
        message = f"The sandbox was not found. {message}"
    body = {"code": status, "reason": ErrorReason.Name(error.reason), "message": message}
    response = JSONResponse(body, status)
    response.raw_headers += headers.INERT
    return response
