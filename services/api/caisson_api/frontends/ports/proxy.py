"""Passes one request through a tunnel, and its reply back. Neither body is held."""

from contextlib import suppress

import h11
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from caisson_api.frontends.ports import headers
from caisson_api.frontends.ports.headers import Field
from caisson_api.frontends.ports.reply import Reply
from caisson_api.http.exchange import Exchange
from caisson_api.http.upgrade import can_upgrade, upgrade
from caisson_api.model.port_target import PortTarget
from caisson_api.routing.tunnel import Tunnel
from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.tasks import concurrently


def request_head(scope: Scope, fields: list[Field]) -> h11.Request:
    if can_upgrade(scope):
        framing = [(b"connection", b"Upgrade"), (b"upgrade", b"websocket")]
    else:
        framing = [(b"connection", b"close")]
        framing += [field for field in scope["headers"] if field[0] == b"transfer-encoding"]
    target = scope["raw_path"] + b"?" * bool(scope["query_string"]) + scope["query_string"]
    try:
        return h11.Request(method=scope["method"], target=target, headers=[*fields, *framing])
    except h11.LocalProtocolError:
        raise CaissonError(Reason.INVALID_ARGUMENT, "The request is not valid HTTP/1.1.") from None


async def forward(
    tunnel: Tunnel, target: PortTarget, head: h11.Request, exchange: Exchange
) -> None:
    connection = h11.Connection(h11.CLIENT, max_incomplete_event_size=headers.MAX_HEAD_BYTES)
    reply = Reply(connection, tunnel.read)

    async def upload() -> None:
        """Goes on to watch for the client's leaving."""
        await tunnel.write(connection.send(head))
        while (event := await exchange.request.receive())["type"] == "http.request":
            if event["body"]:
                await tunnel.write(connection.send(h11.Data(event["body"])))
            if not event["more_body"]:
                await tunnel.write(connection.send(h11.EndOfMessage()))
        raise ClientDisconnect

    # A server may answer before it has read the request, or while it does.
    async with concurrently(upload()):
        answer = await reply.head()
        status = answer.status_code
        fields = headers.for_client(status, answer.headers, target)
        if status != 101:
            start = {"type": "http.response.start", "status": status, "headers": fields}
            await exchange.send(start)
            async for data in reply.body():
                await exchange.send({"type": "http.response.body", "body": data, "more_body": True})
    if status != 101:
        await exchange.send({"type": "http.response.body"})
        return
    with suppress(ConnectionError, CaissonError):
        async with upgrade(exchange.request.scope, fields) as client:
            if early := connection.trailing_data[0]:
                await client.write(early)
            await tunnel.splice(client.read, client.write)
