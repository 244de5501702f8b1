"""Serves E2B's routes beside the native ones. No path belongs to both."""

from starlette.requests import ClientDisconnect, Request
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from caisson_api.frontends.e2b import control, envd, interpreter, templates, volumes
from caisson_api.frontends.e2b.errors import E2bError, error_response, unsupported
from caisson_api.frontends.e2b.routing import Call, Declared
from caisson_api.routing.router import Relay
from caisson_lib.base.errors import CaissonError
from caisson_lib.observability.instrument import ABANDONED, ServedCall, outcome_of
from caisson_lib.rpc.serve import unexpected
from caisson_lib.settings.api import ApiSettings

# The first that matches wins.
ROUTES = [
    *control.ROUTES,
    *envd.ROUTES,
    *interpreter.ROUTES,
    *templates.ROUTES,
    *volumes.ROUTES,
]
# A path that starts with one of these is E2B's, even where no route serves it.
_OWN = {route.path.split("/")[1] for route in ROUTES} | {"secrets"}


class _Endpoint:
    def __init__(self, relay: Relay, settings: ApiSettings, route: Declared) -> None:
        self._relay = relay
        self._settings = settings
        self._route = route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        name = f"e2b {self._route.method} {self._route.path}"
        begun = False

        async def watched(message: Message) -> None:
            nonlocal begun
            begun = True
            await send(message)

        with ServedCall("e2b", name, request.headers) as call:
            try:
                if self._route.keyed:
                    await self._relay.admit_key(request.headers)
                response = await self._route.handler(Call(request, self._relay, self._settings))
                await response(scope, receive, watched)
                return
            except ClientDisconnect:
                call.outcome = ABANDONED
                return
            except (CaissonError, E2bError) as raised:
                error = raised
            except Exception:
                error = unexpected(name)
            call.outcome = _outcome(error)
            # Otherwise the server closes the unfinished reply, which clients notice.
            if not begun:
                await error_response(error)(scope, receive, send)


def _outcome(error: CaissonError | E2bError) -> str:
    return f"http_{error.status}" if isinstance(error, E2bError) else outcome_of(error)


def with_e2b(relay: Relay, settings: ApiSettings, native: ASGIApp) -> ASGIApp:
    routes = [(r.method, Route(r.path, _Endpoint(relay, settings, r))) for r in ROUTES]

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        # Matched before decoding, so that an encoded slash stays inside its parameter.
        path = scope["raw_path"].decode("latin-1")
        if scope["type"] != "http" or path[1:].partition("/")[0] not in _OWN:
            return await native(scope, receive, send)
        scope["path"] = path
        for method, route in routes:
            if method == scope["method"]:
                match, found = route.matches(scope)
                if match == Match.FULL:
                    return await route.app({**scope, **found}, receive, send)
        refusal = unsupported(f"{scope['method']} {path[:200]}", "See docs/using/e2b.md.")
        return await error_response(refusal)(scope, receive, send)

    return app
