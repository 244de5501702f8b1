"""The routes of the REST API."""

import json
from functools import cache

from starlette.responses import JSONResponse, Response
from starlette.routing import compile_path
from starlette.types import ASGIApp, Receive, Scope, Send

from caisson_api.auth.authenticator import Authenticator
from caisson_api.frontends.rest.endpoint import Endpoint
from caisson_api.frontends.rest.openapi import openapi
from caisson_api.http.exchange import JSON, to_json
from caisson_api.model.rpcs import RPCS
from caisson_api.routing.router import Router
from caisson_lib.base.errors import CaissonError, Reason


def rest_app(authenticator: Authenticator, router: Router) -> ASGIApp:
    routes: list[tuple[str, str, ASGIApp]] = [
        (rpc.route.method, rpc.route.path, Endpoint(authenticator, router, rpc))
        for rpc in RPCS.values()
    ]
    # No RPC takes HEAD, which a stream would never finish.
    for method in ("GET", "HEAD"):
        routes.append((method, "/healthz", JSONResponse({"status": "serving"})))
        routes.append((method, "/openapi.json", lambda *asgi: _description()(*asgi)))
    patterns = [(method, compile_path(path)[0], endpoint) for method, path, endpoint in routes]

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        # Matched before decoding, so that an encoded slash stays inside its parameter.
        path, others = scope["raw_path"].decode(), []
        for method, pattern, endpoint in patterns:
            if found := pattern.match(path):
                if method == scope["method"]:
                    scope.update(path=path, path_params=found.groupdict())
                    return await endpoint(scope, receive, send)
                others.append(method)
        return await _no_route(scope["method"], path, others)(scope, receive, send)

    return app


def _no_route(method: str, path: str, others: list[str]) -> Response:
    allowed = ", ".join(sorted(others))
    hint = f"This path takes {allowed}." if allowed else "/openapi.json lists the routes."
    error = CaissonError(Reason.NOT_FOUND, f"There is no route {method} {path[:200]}. {hint}")
    status, headers = (405, {"allow": allowed}) if allowed else (404, {})
    return Response(to_json(error.to_proto()), status, headers, JSON)


@cache
def _description() -> Response:
    return Response(json.dumps(openapi(), indent=1), media_type=JSON)
