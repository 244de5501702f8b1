"""The console's own calls: who a key is, and the exchange of a key for a ticket and back."""

from collections.abc import Awaitable, Callable

from google.protobuf.message import Message
from starlette.datastructures import Headers

from caisson_api.auth.api_keys import presented_key
from caisson_api.auth.authenticator import Authenticator
from caisson_api.clients.channels import AuthenticationStub
from caisson_proto.vault.v1.authentication_pb2 import IssueTicketRequest, RedeemTicketRequest

_DEADLINE = 30.0


class SignIn:
    def __init__(self, authenticator: Authenticator, vault: AuthenticationStub) -> None:
        self._vault = vault
        self.routes: dict[tuple[str, str], Callable[[Headers], Awaitable[Message]]] = {
            ("GET", "caller"): authenticator.admit_key,
            ("POST", "tickets"): self._issue,
            ("POST", "tickets/redeem"): self._redeem,
        }

    async def _issue(self, headers: Headers) -> Message:
        request = IssueTicketRequest(key=presented_key(headers))
        return await self._vault.IssueTicket(request, timeout=_DEADLINE)

    async def _redeem(self, headers: Headers) -> Message:
        """The ticket comes where a key would, which proxies know not to log."""
        request = RedeemTicketRequest(ticket=presented_key(headers))
        return await self._vault.RedeemTicket(request, timeout=_DEADLINE)
