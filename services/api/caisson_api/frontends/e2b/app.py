"""Serves E2B's routes beside the native ones. No path belongs to both."""

from collections.abc import Callable

from starlette.requests import ClientDisconnect, Request
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from caisson_api.frontends.e2b import control, envd, templates
from caisson_api.frontends.e2b.errors import E2bError, error_response, unsupported
from caisson_api.frontends.e2b.interpreter import cells
from caisson_api.frontends.e2b.routes import E2bContext, E2bRoute
from caisson_api.frontends.e2b.volumes import contents
from caisson_lib.base.errors import CaissonError
from caisson_lib.observability.instrument import ABANDONED, ServedCall, outcome_of
from caisson_lib.rpc.serve import unexpected

# The first that matches wins.
ROUTES = [*control.ROUTES, *envd.ROUTES, *cells.routes, *templates.ROUTES, *contents.routes]
# A path that starts with one of these is E2B's, even where no route serves it.
_OWN = {route.path.split("/")[1] for route in ROUTES} | {"secrets"}


class _Endpoint:
    def __init__(self, context_of: Callable[[Request], E2bContext], route: E2bRoute) -> None:
        self._context_of = context_of
        self._route = route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        ctx = self._context_of(Request(scope, receive))
        name = f"e2b {self._route.method} {self._route.path}"
        begun = False

        async def watched(message: Message) -> None:
            nonlocal begun
            begun = True
            await send(message)

        with ServedCall("e2b", name, ctx.request.headers) as call:
            try:
                if self._route.keyed:
                    await ctx.authenticator.admit_key(ctx.request.headers)
                response = await self._route.handler(ctx)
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


def with_e2b(context_of: Callable[[Request], E2bContext], native: ASGIApp) -> ASGIApp:
    routes = [(r.method, Route(r.path, _Endpoint(context_of, r))) for r in ROUTES]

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
