"""The routes of the REST API."""

import json
from functools import cache

from starlette import routing
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from caisson_api.auth.authenticator import Authenticator
from caisson_api.frontends.rest.endpoint import Endpoint
from caisson_api.frontends.rest.openapi import openapi
from caisson_api.http.exchange import JSON, to_json
from caisson_api.model.rpcs import RPCS
from caisson_api.routing.router import Router
from caisson_lib.base.errors import CaissonError, Reason


def rest_app(authenticator: Authenticator, router: Router) -> ASGIApp:
    routes = [Route(r.route.path, Endpoint(authenticator, router, r)) for r in RPCS.values()]
    for route, rpc in zip(routes, RPCS.values(), strict=True):
        # Given to its constructor, GET would bring HEAD, which a stream would never finish.
        route.methods = {rpc.route.method}
    routes += [Route("/healthz", _health), Route("/openapi.json", _description)]
    fallback = Route("/{anything:path}", _NoRoute(routes))
    dispatch = routing.Router([*routes, fallback], redirect_slashes=False)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        # Matched before decoding, so that an encoded slash stays inside its parameter.
        scope["path"] = scope["raw_path"].decode()
        await dispatch(scope, receive, send)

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
