"""Watches a container registry's login at a host that refuses a guest's own credentials."""

from caisson_netgw.policy.guest_credentials import guarding
from caisson_netgw.protocols.http import GuestSide, HttpResponse
from caisson_netgw.proxy.interceptors.interface import Exchange, Forward, GuestWrapper, Interceptor

_MAX_ANSWER_BYTES = 64 << 10


def interceptor_for(exchange: Exchange) -> Interceptor | None:
    sandbox, host, request = exchange.session.sandbox, exchange.host, exchange.request
    for_token = sandbox.registry_logins.is_token_request(host, request)
    if not (for_token or request.target.startswith(b"/v2/")):
        return None
    if not (exchange.session.tls and guarding(sandbox.policy.secrets, host)):
        return None

    async def watch(guest: GuestSide, forward: Forward) -> None:
        if for_token:
            request.drop(b"accept-encoding")
        await forward(_Watch(guest, exchange, for_token=for_token))

    return watch


class _Watch(GuestWrapper):
    def __init__(self, guest: GuestSide, exchange: Exchange, *, for_token: bool) -> None:
        super().__init__(guest)
        self._exchange = exchange
        self._logins = exchange.session.sandbox.registry_logins
        self._for_token = for_token
        self._answer: bytes | None = None

    def respond(self, response: HttpResponse) -> None:
        self._logins.note_challenge(self._exchange.host, self._exchange.request, response)
        if self._for_token and response.status == 200:
            self._answer = b""
        self.guest.respond(response)

    async def write(self, data: bytes) -> None:
        if self._answer is not None and len(self._answer) + len(data) <= _MAX_ANSWER_BYTES:
            self._answer += data
            # Before the guest has the end, as it may then use the token at once.
            if data.rstrip().endswith(b"}"):
                self._logins.note_answer(self._exchange.host, self._answer)
        else:
            self._answer = None
        await self.guest.write(data)
