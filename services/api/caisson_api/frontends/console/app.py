"""Serves /console/. It must sit behind the port proxy, which takes guests' host names."""

from starlette.datastructures import Headers
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from caisson_api.auth.authenticator import Authenticator
from caisson_api.clients.channels import AuthenticationStub
from caisson_api.frontends.console import headers
from caisson_api.frontends.console.files import read_files
from caisson_api.frontends.console.sign_in import SignIn
from caisson_api.http.exchange import JSON, to_json
from caisson_api.model.http_status import http_status
from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.rpc.serve import unexpected

_PREFIX = "/console/"


class Console:
    def __init__(
        self, authenticator: Authenticator, vault: AuthenticationStub, others: ASGIApp
    ) -> None:
        self._calls = SignIn(authenticator, vault).routes
        self._files = read_files()
        self._others = others

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, answer = scope["path"], self._others
        if path.startswith(_PREFIX):
            name = path.removeprefix(_PREFIX)
            answer = await self._answer(scope["method"], name, Headers(scope=scope))
        elif path == "/console" or (path == "/" and _from_browser(scope)):
            # Relative, so that it holds behind a proxy that adds a prefix.
            answer = RedirectResponse("console/")
        await answer(scope, receive, send)

    async def _answer(self, method: str, name: str, sent: Headers) -> Response:
        if method in ("GET", "HEAD") and (file := self._files.get(name)):
            if file.headers["etag"] in sent.get("if-none-match", ""):
                return Response(status_code=304, headers=file.headers)
            return Response(file.content, 200, file.headers, file.media_type)
        try:
            if not (call := self._calls.get((method, name))):
                raise CaissonError(
                    Reason.NOT_FOUND, f"The console has no such page. It starts at {_PREFIX}."
                )
            reply, status = await call(sent), 200
        except Exception as raised:
            error = raised if isinstance(raised, CaissonError) else unexpected("console")
            reply, status = error.to_proto(), http_status(error)
        return Response(to_json(reply), status, headers.for_call(), JSON)


def _from_browser(scope: Scope) -> bool:
    return scope["method"] == "GET" and "text/html" in Headers(scope=scope).get("accept", "")
