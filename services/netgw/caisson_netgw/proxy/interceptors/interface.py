"""What an interceptor is given. It changes a body or a response by wrapping the guest's side."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from caisson_lib.policy import Host
from caisson_netgw.protocols.http import Field, GuestSide, HttpRequest, HttpResponse
from caisson_netgw.proxy.session import HttpSession
from caisson_proto.api.v1.audit_pb2 import AuditRecord


@dataclass(frozen=True, slots=True)
class Exchange:
    """A request that the policy allows. It holds placeholders, and no secret's value."""

    session: HttpSession
    host: Host
    request: HttpRequest
    # Written when the request goes out or is refused. It then names the secrets that it carried.
    record: AuditRecord
    # Runs another request on the sandbox's behalf, through the policy and all the interceptors.
    send: Callable[[HttpSession, GuestSide, HttpRequest], Awaitable[None]]


# Sends the request on, and gives the redacted response to that side.
Forward = Callable[[GuestSide], Awaitable[None]]
# Forwards, answers the guest itself, or raises `Refusal`.
Interceptor = Callable[[GuestSide, Forward], Awaitable[None]]


class GuestWrapper:
    """A guest's side that passes everything on, for a subclass to override in part."""

    def __init__(self, guest: GuestSide) -> None:
        self.guest = guest

    @property
    def ready(self) -> bool:
        return self.guest.ready

    @property
    def trailers(self) -> list[Field]:
        return self.guest.trailers

    @property
    def answered(self) -> bool:
        return self.guest.answered

    @property
    def reusable(self) -> bool:
        return self.guest.reusable

    async def read(self) -> bytes:
        return await self.guest.read()

    def respond(self, response: HttpResponse) -> None:
        self.guest.respond(response)

    def flush(self) -> None:
        self.guest.flush()

    async def drain(self) -> None:
        await self.guest.drain()

    async def write(self, data: bytes) -> None:
        await self.guest.write(data)

    async def finish(self, trailers: list[Field]) -> None:
        await self.guest.finish(trailers)
