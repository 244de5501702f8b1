"""How a module declares E2B routes, and what its handlers are given.

routes = Routes()

@routes.on("GET", "/sandboxes/{sandbox_id}")
async def info(ctx: E2bContext) -> Response:
    found = await ctx.router.unary(GetSandboxRequest(sandbox_id=ctx.param("sandbox_id")))
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar
from urllib.parse import unquote

from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.requests import Request
from starlette.responses import Response

from caisson_api.auth.authenticator import Authenticator
from caisson_api.auth.signed_urls import SignedUrls
from caisson_api.auth.tokens import Tokens
from caisson_api.frontends.e2b.errors import E2bError, unsupported
from caisson_api.http.exchange import Exchange
from caisson_api.routing.router import Router
from caisson_lib.settings.api import ApiSettings


class Fields(BaseModel):
    """A JSON body or a query. A field that it does not declare is refused by name."""

    model_config = ConfigDict(extra="forbid", frozen=True)


F = TypeVar("F", bound=Fields)


def _refusal(error: ValidationError) -> E2bError:
    """Names the field, and never quotes a value, which may be a credential."""
    problem = error.errors(include_input=False)[0]
    field = ".".join(str(part)[:100] for part in problem["loc"])
    if problem["type"] == "extra_forbidden":
        return unsupported(f"the option {field}")
    return E2bError(400, f"{field or 'The body'}: {problem['msg']}.")


def parse_json(fields: type[F], text: bytes) -> F:
    """No text counts as `{}`."""
    try:
        return fields.model_validate_json(text or b"{}", strict=True)
    except ValidationError as error:
        raise _refusal(error) from None


@dataclass(frozen=True)
class E2bContext:
    settings: ApiSettings
    authenticator: Authenticator
    router: Router
    tokens: Tokens
    signed_urls: SignedUrls
    exchange: Exchange

    @property
    def request(self) -> Request:
        return self.exchange.request

    @property
    def wait_seconds(self) -> int:
        """How long the call may wait for room."""
        text = self.request.headers.get("caisson-wait-seconds", "").strip()
        if text and not (text.isascii() and text.isdigit() and len(text) <= 9):
            raise E2bError(400, "Caisson-Wait-Seconds must be a whole number of seconds.")
        return int(text or self.settings.e2b_wait_seconds)

    def param(self, name: str) -> str:
        return unquote(self.request.path_params[name])

    async def body(self, fields: type[F]) -> F:
        return parse_json(fields, await self.exchange.read_all())

    def query(self, fields: type[F]) -> F:
        try:
            return fields.model_validate(dict(self.request.query_params))
        except ValidationError as error:
            raise _refusal(error) from None


# It returns a response, streams one through the exchange, or raises `E2bError` or `CaissonError`.
# If it does none of these, the reply is 204.
Handler = Callable[[E2bContext], Awaitable[Response | None]]


class E2bRoute(NamedTuple):
    method: str
    path: str
    handler: Handler
    keyed: bool


class Routes(list[E2bRoute]):
    def on(self, method: str, *paths: str, keyed: bool = True) -> Callable[[Handler], Handler]:
        """Unless `keyed` is false, the API key is checked before the handler runs."""

        def declare(handler: Handler) -> Handler:
            self.extend(E2bRoute(method, path, handler, keyed) for path in paths)
            return handler

        return declare
