"""The routes of the REST API."""

import json
from functools import cache

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Match, Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from caisson_api.frontends.rest.endpoint import Endpoint
from caisson_api.frontends.rest.exchange import JSON
from caisson_api.frontends.rest.mapping import to_json
from caisson_api.frontends.rest.openapi import openapi
from caisson_api.model.contract import RPCS
from caisson_api.routing.router import Relay
from caisson_lib.base.errors import CaissonError, Reason


def rest_app(relay: Relay) -> ASGIApp:
    routes = [
        *(Route(r.route.path, Endpoint(relay, r), methods=[r.route.method]) for r in RPCS.values()),
        Route("/healthz", _health),
        Route("/openapi.json", _description),
    ]
    for route in routes[: len(RPCS)]:
        # Starlette adds HEAD to every GET, and a stream would never finish one.
        route.methods = (route.methods or set()) - {"HEAD"}
    router = Router([*routes, Route("/{anything:path}", _NoRoute(routes))], redirect_slashes=False)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        # Matched before decoding, so that an encoded slash stays inside its parameter.
        scope["path"] = scope["raw_path"].decode()
        await router(scope, receive, send)

    return app


class _NoRoute:
    def __init__(self, routes: list[Route]) -> None:
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        near = (route for route in self._routes if route.matches(scope)[0] == Match.PARTIAL)
        allowed = ", ".join(sorted(method for route in near for method in route.methods or ()))
        hint = f"This path takes {allowed}." if allowed else "/openapi.json lists the routes."
        error = CaissonError(
            Reason.NOT_FOUND, f"There is no route {scope['method']} {scope['path'][:200]}. {hint}"
        )
        status, headers = (405, {"allow": allowed}) if allowed else (404, {})
        await Response(to_json(error.to_proto()), status, headers, JSON)(scope, receive, send)


async def _health(request: Request) -> Response:
    return JSONResponse({"status": "serving"})


@cache
def _document() -> str:
    return json.dumps(openapi(), indent=1)


async def _description(request: Request) -> Response:
    return Response(_document(), media_type=JSON)
