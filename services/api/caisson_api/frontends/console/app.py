"""Serves /console/. It must sit behind the port proxy, which takes guests' host names."""

from dataclasses import dataclass, field

from google.protobuf.message import Message
from starlette.datastructures import Headers
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from caisson_api.auth.api_keys import presented_key
from caisson_api.auth.authenticator import Authenticator
from caisson_api.clients.channels import AuthenticationStub
from caisson_api.frontends.console import headers
from caisson_api.frontends.console.files import File, read_files
from caisson_api.http.exchange import JSON, to_json
from caisson_api.model.http_status import http_status
from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.rpc.serve import unexpected
from caisson_proto.vault.v1.authentication_pb2 import IssueTicketRequest, RedeemTicketRequest

_PREFIX = "/console/"
_DEADLINE = 30.0


@dataclass(frozen=True)
class Console:
    authenticator: Authenticator
    vault: AuthenticationStub
    others: ASGIApp
    files: dict[str, File] = field(default_factory=read_files)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, answer = scope["path"], self.others
        if path.startswith(_PREFIX):
            name = path.removeprefix(_PREFIX)
            answer = await self._answer(scope["method"], name, Headers(scope=scope))
        elif path == "/console" or (path == "/" and _from_browser(scope)):
            # Relative, so that it holds behind a proxy that adds a prefix.
            answer = RedirectResponse("console/")
        await answer(scope, receive, send)

    async def _answer(self, method: str, name: str, sent: Headers) -> Response:
        if method in ("GET", "HEAD") and (file := self.files.get(name)):
            if file.headers["etag"] in sent.get("if-none-match", ""):
                return Response(status_code=304, headers=file.headers)
            return Response(file.content, 200, file.headers, file.media_type)
        try:
            reply, status = await self._sign_in(method, name, sent), 200
        except Exception as raised:
            error = raised if isinstance(raised, CaissonError) else unexpected("console")
            reply, status = error.to_proto(), http_status(error)
        return Response(to_json(reply), status, headers.FOR_CALL, JSON)

    async def _sign_in(self, method: str, name: str, sent: Headers) -> Message:
        """The console's own calls: who a key is, and its exchange for a ticket and back."""
        match method, name:
            case "GET", "caller":
                return await self.authenticator.admit_key(sent)
            case "POST", "tickets":
                issue = IssueTicketRequest(key=presented_key(sent))
                return await self.vault.IssueTicket(issue, timeout=_DEADLINE)
            case "POST", "tickets/redeem":
                # The ticket comes where a key would, which proxies know not to log.
                redeem = RedeemTicketRequest(ticket=presented_key(sent))
                return await self.vault.RedeemTicket(redeem, timeout=_DEADLINE)
        raise CaissonError(
            Reason.NOT_FOUND, f"The console has no such page. It starts at {_PREFIX}."
        )


def _from_browser(scope: Scope) -> bool:
    return scope["method"] == "GET" and "text/html" in Headers(scope=scope).get("accept", "")
