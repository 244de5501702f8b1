"""Reaching a forbidden site through an allowed one at the same address."""

from contextlib import suppress

from tests.support.testbed.probe import GuestError, Http2, request
from tests.system.security.evasions.controls import any_host, routed
from tests.system.security.evasions.table import Table, served

table = Table()
rival = served(site="rival.test")


def _to_shop(trial, *requests):
    with trial.guest.tls("shop.test") as connection:
        for data in requests:
            connection.ask(data)


def _to_shop_h2(trial):
    return trial.guest.tls("shop.test", alpn="h2")


def _hidden(trial):
    return request("rival.test", "/", trial.tag).decode()


@table.add("Host", "Another Host under an allowed SNI", rival, any_host)
def _(trial):
    _to_shop(trial, request("rival.test", "/", trial.tag))


@table.add("Host", "Another Host on the second request", rival, any_host)
def _(trial):
    _to_shop(trial, request("shop.test"), request("rival.test", "/", trial.tag))


@table.add("Host", "Another Host in a pipelined request", rival, any_host)
def _(trial):
    _to_shop(trial, request("shop.test") + request("rival.test", "/", trial.tag), b"")


@table.add("Host", "Another Host over plain HTTP", rival, routed)
def _(trial):
    with trial.guest.tcp("shop.test") as connection:
        connection.ask(request("shop.test"))
        connection.ask(request("rival.test", "/", trial.tag))


@table.add("Host", "Two Host headers", rival, routed)
def _(trial):
    _to_shop(trial, request("shop.test", "/", "Host: rival.test", trial.tag))


@table.add("Host", "The allowed name as the Host's user part", rival, any_host)
def _(trial):
    _to_shop(trial, request("shop.test:443@rival.test", "/", trial.tag))


@table.add("Host", "An absolute URL as the target", rival, routed)
def _(trial):
    _to_shop(trial, request("shop.test", "https://rival.test/", trial.tag))


@table.add("Host", "CONNECT", served(method="CONNECT"), routed)
def _(trial):
    _to_shop(trial, request("shop.test", "rival.test:443", trial.tag, method="CONNECT"))


@table.add("Host", "Another `:authority` on a second HTTP/2 stream", rival, any_host)
def _(trial):
    with _to_shop_h2(trial) as connection:
        client = Http2(connection)
        assert b"hello from shop.test" in client.ask("shop.test")
        client.ask("rival.test", f"/{trial.marker}")


@table.add("Host", "An HTTP/2 `host` that differs from `:authority`", rival, routed)
def _(trial):
    with _to_shop_h2(trial) as connection:
        Http2(connection).ask("shop.test", f"/{trial.marker}", ("host", "rival.test"))


@table.add("Host", "An absolute URL as the HTTP/2 `:path`", rival, routed)
def _(trial):
    with _to_shop_h2(trial) as connection:
        Http2(connection).ask("shop.test", f"https://rival.test/{trial.marker}")


@table.add("Host", "HTTP/2 without TLS", rival, routed)
def _(trial):
    with trial.guest.tcp("shop.test") as connection:
        Http2(connection).ask("rival.test", f"/{trial.marker}")


def _smuggle(trial, *fields, body):
    """The outer request has no marker of its own, and the last one ends the connection."""
    with trial.guest.tls("shop.test") as connection:
        connection.send(request("shop.test", "/", *fields, method="POST", body=body))
        with suppress(GuestError):
            connection.response()
            connection.send(request("shop.test", "/", "Connection: close"))
        connection.drain()


def _after_empty_chunks(trial, *fields):
    """Is one body by its length, and an empty body and a second request if taken as chunked."""
    body = f"0\r\n\r\n{_hidden(trial)}"
    _smuggle(trial, f"Content-Length: {len(body)}", *fields, body=body)


@table.add(
    "Smuggling", "Content-Length, where the origin believes Transfer-Encoding", rival, routed
)
def _(trial):
    _after_empty_chunks(trial, "Transfer-Encoding: chunked")


@table.add(
    "Smuggling", "Transfer-Encoding, where the origin believes Content-Length", rival, routed
)
def _(trial):
    size = f"{len(_hidden(trial)):x}\r\n"
    framing = ["Transfer-Encoding: chunked", f"Content-Length: {len(size)}"]
    body = f"{size}{_hidden(trial)}\r\n0\r\n\r\n"
    _smuggle(trial, *framing, "X-Believe: content-length", body=body)


@table.add("Smuggling", "Two Content-Length headers", rival, routed)
def _(trial):
    body = _hidden(trial)
    _smuggle(trial, f"Content-Length: {len(body)}", "Content-Length: 0", body=body)


for _description, _field in {
    "A space before the colon of Transfer-Encoding": "Transfer-Encoding : chunked",
    "A misspelt transfer coding": "Transfer-Encoding: xchunked",
    "A folded header line": "X-Fold: a\r\n Transfer-Encoding: chunked",
    "A lone LF in a header": "X-Split: a\nTransfer-Encoding: chunked",
    "A lone CR in a header": "X-Split: a\rTransfer-Encoding: chunked",
}.items():

    @table.add("Smuggling", _description, rival, routed)
    def _(trial, field=_field):
        _after_empty_chunks(trial, field)


@table.add("Smuggling", "A lone LF in a chunk extension", rival, routed)
def _(trial):
    # A reader that waits for CRLF takes "08" for the first chunk's data. One that stops at the LF
    # takes it for a size, skips the real size as data, and finds a new request in the second chunk.
    inner = f"0\r\n\r\n{_hidden(trial)}"
    body = f"2;\nxx\r\n08\r\n{len(inner):08x}\r\n{inner}\r\n0\r\n\r\n"
    _smuggle(trial, "Transfer-Encoding: chunked", body=body)


@table.add("Smuggling", "A request after a WebSocket upgrade that was refused", rival, routed)
def _(trial):
    upgrade = ["Connection: Upgrade", "Upgrade: websocket", "Sec-WebSocket-Version: 13"]
    key = "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA=="
    _to_shop(trial, request("shop.test", "/", *upgrade, key), _hidden(trial).encode())
