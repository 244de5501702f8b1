"""Answers a client that takes its placeholder to the token server to exchange it.

The access token that it gets is the placeholder again, so an OAuth library works as it is.
"""

import json
from collections.abc import Sequence
from functools import partial

from caisson_netgw.policy.secret import Endpoint, Secret
from caisson_netgw.protocols.http import GuestSide, HttpResponse, basic_login, field
from caisson_netgw.proxy.interceptors.interface import Exchange, Forward, GuestWrapper, Interceptor
from caisson_netgw.secrets.held_body import read_body, slices


def interceptor_for(exchange: Exchange) -> Interceptor | None:
    session, host, request = exchange.session, exchange.host, exchange.request
    if request.method != b"POST" or not session.tls:
        return None
    here = Endpoint(host, session.port, request.target.partition(b"?")[0])
    secrets = [each for each in session.sandbox.policy.secrets if each.token_endpoint == here]
    return partial(_exchange, exchange, secrets) if secrets else None


async def _exchange(
    exchange: Exchange, secrets: Sequence[Secret], guest: GuestSide, forward: Forward
) -> None:
    sandbox, request = exchange.session.sandbox, exchange.request
    with sandbox.held_bodies.hold() as hold:
        body = await read_body(guest, request, hold)
        login = basic_login(request.values.get(b"authorization"))
        secret = next((s for s in secrets if s.placeholder in body or s.placeholder in login), None)
        if not secret:
            await forward(_AlreadyRead(guest, body))
            return
    exchange.record.reason = f"The gateway answered, with the placeholder of {secret.name}."
    await sandbox.audit.allow(exchange.record)
    token = {
        "access_token": secret.placeholder.decode(),
        "token_type": "Bearer",
        "expires_in": 3600,
    }
    answer = json.dumps(token).encode()
    fields = [field(b"Content-Type", b"application/json"), field(b"Cache-Control", b"no-store")]
    response = HttpResponse(200, b" OK", b"1.1", fields)
    response.has_body = True
    response.set_length(len(answer))
    guest.respond(response)
    await guest.write(answer)
    await guest.finish([])


class _AlreadyRead(GuestWrapper):
    def __init__(self, guest: GuestSide, body: bytearray) -> None:
        super().__init__(guest)
        self._pieces = slices(body)

    async def read(self) -> bytes:
        return next(self._pieces, b"")
