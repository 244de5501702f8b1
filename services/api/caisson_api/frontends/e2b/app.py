"""Serves E2B's routes beside the native ones. No path belongs to both."""

from collections.abc import Callable
from typing import Any

from starlette.responses import Response
from starlette.routing import compile_path
from starlette.types import ASGIApp, Receive, Scope, Send

from caisson_api.frontends.e2b.control import (
    listing,
    logs,
    metrics,
    network,
    pausing,
    sandboxes,
    snapshots,
    timers,
    volumes,
)
from caisson_api.frontends.e2b.envd import (
    compose,
    filesystem,
    processes,
    status,
    transfers,
    watches,
)
from caisson_api.frontends.e2b.errors import E2bError, error_response, unsupported
from caisson_api.frontends.e2b.interpreter import cells
from caisson_api.frontends.e2b.routes import E2bContext, E2bRoute
from caisson_api.frontends.e2b.templates import builds, catalogue, uploads
from caisson_api.frontends.e2b.volumes import contents
from caisson_api.http.exchange import Exchange
from caisson_api.routing.locations import WAIT_SECONDS
from caisson_lib.base.errors import CaissonError

_MODULES: tuple[Any, ...] = (
    *(metrics, sandboxes, listing, timers, pausing, logs, network, snapshots, volumes),
    *(status, transfers, compose, processes.service, filesystem.service, watches.service),
    *(cells, catalogue, builds, uploads, contents),
)
# The first that matches wins.
ROUTES: list[E2bRoute] = [route for module in _MODULES for route in module.routes]
# A path that starts with one of these is E2B's, even where no route serves it.
_OWN = {route.path.split("/")[1] for route in ROUTES} | {"secrets"}


async def _serve(ctx: E2bContext, route: E2bRoute) -> None:
    async def fail(error: CaissonError | E2bError) -> None:
        await ctx.exchange.respond(error_response(error))

    async with ctx.exchange.serving("e2b", f"e2b {route.method} {route.path}", fail) as call:
        try:
            if route.keyed:
                await ctx.authenticator.admit_key(ctx.request.headers)
            WAIT_SECONDS.set(ctx.wait_seconds)
            await ctx.exchange.respond(await route.handler(ctx) or Response(status_code=204))
        except E2bError as error:
            call.outcome = f"http_{error.status}"
            await fail(error)


def with_e2b(context_of: Callable[[Exchange], E2bContext], native: ASGIApp) -> ASGIApp:
    patterns = [(compile_path(route.path)[0], route) for route in ROUTES]

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        # Matched before decoding, so that an encoded slash stays inside its parameter.
        path = scope["raw_path"].decode("latin-1")
        if scope["type"] != "http" or path[1:].partition("/")[0] not in _OWN:
            return await native(scope, receive, send)
        for pattern, route in patterns:
            if route.method == scope["method"] and (found := pattern.match(path)):
                scope.update(path=path, path_params=found.groupdict())
                return await _serve(context_of(Exchange(scope, receive, send)), route)
        refusal = unsupported(f"{scope['method']} {path[:200]}", "See docs/using/e2b.md.")
        return await error_response(refusal)(scope, receive, send)

    return app
