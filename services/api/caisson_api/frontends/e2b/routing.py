"""How a module declares E2B routes, and what its handlers are given.

routes = Routes()

@routes.on("GET", "/sandboxes/{sandbox_id}")
async def info(call: Call) -> Response:
    found = await call.relay.ask(GetSandboxRequest(sandbox_id=call.param("sandbox_id")))
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar
from urllib.parse import unquote

from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.requests import Request
from starlette.types import ASGIApp

from caisson_api.frontends.e2b.errors import E2bError, unsupported
from caisson_api.frontends.rest.exchange import MAX_JSON_BYTES
from caisson_api.frontends.rest.status import BodyTooLargeError
from caisson_api.routing.router import Relay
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
class Call:
    request: Request
    relay: Relay
    settings: ApiSettings

    def param(self, name: str) -> str:
        return unquote(self.request.path_params[name])

    async def read(self) -> bytes:
        body = bytearray()
        async for part in self.request.stream():
            body += part
            if len(body) > MAX_JSON_BYTES:
                raise BodyTooLargeError(MAX_JSON_BYTES)
        return bytes(body)

    async def body(self, fields: type[F]) -> F:
        return parse_json(fields, await self.read())

    def query(self, fields: type[F]) -> F:
        try:
            return fields.model_validate(dict(self.request.query_params))
        except ValidationError as error:
            raise _refusal(error) from None


# It returns a Starlette response or any other ASGI app, or raises `E2bError` or `CaissonError`.
Handler = Callable[[Call], Awaitable[ASGIApp]]


class Declared(NamedTuple):
    method: str
    path: str
    handler: Handler
    keyed: bool


class Routes(list[Declared]):
    def on(self, method: str, *paths: str, keyed: bool = True) -> Callable[[Handler], Handler]:
        """Unless `keyed` is false, the API key is checked before the handler runs."""

        def declare(handler: Handler) -> Handler:
            self.extend(Declared(method, path, handler, keyed) for path in paths)
            return handler

        return declare
