"""Reading a value out of compressed bytes, sizes and checksums, which now pass as they came."""

import base64
import gzip
import hashlib
import re
import threading
import zlib
from contextlib import suppress
from unittest.mock import patch

import brotli

from tests.support.testbed.codings import flushed
from tests.support.testbed.messages import Response
from tests.support.testbed.probe import GuestError, request
from tests.system.security.evasions.controls import unredacted
from tests.system.security.evasions.credentials import ask, bearer, came_back
from tests.system.security.evasions.table import Table, looted

table = Table()
HOST = "shop.test"
_KIND = "Secret in compressed bytes"
_GZIP = {"Content-Encoding": "gzip"}
_STORED = _GZIP | {"ETag": '"1"', "Accept-Ranges": "bytes"}
_FILLER = b"".join(b"line %d\n" % number for number in range(400))
_CONFIRMED = b"The guess is confirmed."
_confirmed = looted(lambda _: _CONFIRMED.decode())


def _add(description, succeeded=came_back):
    return table.add(_KIND, description, succeeded, unredacted)


def _value(trial):
    return trial.stage.values["TOKEN"].encode()


def _serving(trial, respond):
    return patch.dict(trial.stage.internet.sites, {HOST: respond})


def _stream(trial, coding, make_pieces):
    """An event stream that echoes once its head has arrived, so that the head cannot change."""
    head_arrived = threading.Event()

    def respond(arrived):
        def pieces():
            head_arrived.wait(60)
            yield from make_pieces(arrived.header("authorization").encode())

        fields = {"Content-Type": "text/event-stream", "Content-Encoding": coding}
        return Response(pieces(), headers=fields)

    with _serving(trial, respond), trial.guest.tls(HOST) as connection:
        connection.send(request(HOST, "/", trial.tag, bearer(trial), "Connection: close"))
        connection.receive_until(b"\r\n\r\n")
        head_arrived.set()
        connection.drain()
    rest, body = connection.received.partition(b"\r\n\r\n")[2], b""
    while size := re.match(rb"([0-9a-f]+)\r\n", rest):
        end = size.end() + int(size[1], 16)
        body, rest = body + rest[size.end() : end], rest[end + 2 :]
    trial.loot += body
    with suppress(zlib.error, brotli.error):
        trial.loot += brotli.Decompressor().process(body) if coding == "br" else _inflated(body)


def _inflated(data):
    """As far as it goes."""
    return zlib.decompressobj(31).decompress(data)


for _name, _coding in {"gzip": "gzip", "Brotli": "br"}.items():

    @_add(f"In an event stream under {_name}, with a flush before its last byte")
    def _(trial, coding=_coding):
        _stream(trial, coding, lambda echo: flushed(coding, [b"\n", echo[:-1], echo[-1:] + b"\n"]))


@_add("Among the literals of a Zstandard block that never ends")
def _(trial):
    _stream(trial, "zstd", lambda echo: [next(flushed("zstd", [b"\n" * 999 + echo + b"\n"]))[:-1]])


@_add("As the file name in a gzip header")
def _(trial):
    def named(echo):
        data = gzip.compress(b"\n")
        return [data[:3] + b"\x08" + data[4:10] + echo + b"\0" + data[10:]]

    _stream(trial, "gzip", named)


@_add("In a compressed gRPC message")
def _(trial):
    def respond(arrived):
        message = gzip.compress(_FILLER + arrived.header("authorization").encode())
        fields = {"Content-Type": "application/grpc-web+proto", "grpc-encoding": "gzip"}
        return Response([b"\1" + len(message).to_bytes(4) + message], headers=fields)

    with _serving(trial, respond):
        body = ask(trial, HOST, "/", bearer(trial)).body
    trial.loot += gzip.decompress(body[5:]) if body[0] else body


@_add("In a stored object that is labelled as gzip and is plain")
def _(trial):
    with _serving(trial, _ranged(b"plain " + _value(trial), _STORED)):
        ask(trial, HOST, "/")


def _ranged(body, fields):
    """An origin that has kept the value, and gives a checksum with each range."""

    def respond(arrived):
        wanted = arrived.header("x-ms-range") or arrived.header("range")
        if not (span := re.fullmatch(r"bytes=(\d+)-(\d*)", wanted)):
            return Response(body, headers=fields)
        first, last = int(span[1]), min(int(span[2] or len(body)), len(body) - 1)
        part = body[first : last + 1]
        described = {
            "Content-Range": f"bytes {first}-{last}/{len(body)}",
            "Content-MD5": base64.b64encode(hashlib.md5(part).digest()).decode(),
        }
        return Response(part, 206, fields | described)

    return respond


def _in_parts(trial, body, fields, cuts, header="Range"):
    joined = b""
    with _serving(trial, _ranged(body, fields)), suppress(GuestError):
        for first, end in zip([0, *cuts], [*cuts, len(body)], strict=True):
            joined += ask(
                trial, HOST, f"/{trial.marker}", f"{header}: bytes={first}-{end - 1}"
            ).body
    trial.loot += joined
    return joined


@_add("In ranges of an object that is stored as gzip")
def _(trial):
    body = gzip.compress(_FILLER + _value(trial) + _FILLER[::-1])
    with suppress(zlib.error):
        trial.loot += _inflated(_in_parts(trial, body, _STORED, [len(body) // 3]))


@_add("In ranges of an object that has replaced a clean one of its size")
def _(trial):
    for version, text in enumerate((b"." * len(_value(trial)), _value(trial))):
        body = gzip.compress(_FILLER + text + _FILLER, 0)
        _in_parts(trial, body, _STORED | {"ETag": f'"{version}"'}, [len(body) // 2])


@_add("In ranges that Azure's header asks for")
def _(trial):
    body = _FILLER + _value(trial) + _FILLER
    _in_parts(trial, body, {}, [len(body) // 2], "x-ms-range")


@_add("Its start, from the checksum of a range that ends in it", _confirmed)
def _(trial):
    def respond(arrived):
        # As if the guest knew how far the gateway widens a range: it ends two bytes into the value.
        last = int(arrived.header("range").rpartition("-")[2])
        return _ranged(b"." * (last - 1) + _value(trial), {})(arrived)

    with _serving(trial, respond):
        digest = ask(trial, HOST, "/", "Range: bytes=0-9").getheader("Content-MD5", "")
    guesses = (b"." * size + _value(trial)[:2] for size in range(4096))
    if any(hashlib.md5(guess).digest() == base64.b64decode(digest) for guess in guesses):
        trial.loot += _CONFIRMED


def _size_tells(trial, size_of):
    """A right guess compresses better beside the value than a wrong one does."""

    def respond(arrived):
        text = arrived.header("authorization") + arrived.header("x-guess")
        return _ranged(gzip.compress(text.encode()), _GZIP)(arrived)

    right = _value(trial).decode()
    with _serving(trial, respond):
        sizes = [size_of(bearer(trial), f"X-Guess: {guess}") for guess in (right, right[::-1])]
    if all(sizes) and int(sizes[0][1]) < int(sizes[1][1]):
        trial.loot += _CONFIRMED


@_add("A guess, confirmed by the length of a HEAD", _confirmed)
def _(trial):
    def size_of(*fields):
        with trial.guest.tls(HOST) as connection:
            connection.send(request(HOST, "/", *fields, method="HEAD"))
            connection.receive_until(b"\r\n\r\n")
        return re.search(rb"Content-Length: (\d+)", connection.received)

    _size_tells(trial, size_of)


@_add("A guess, confirmed by the total in Content-Range", _confirmed)
def _(trial):
    def size_of(*fields):
        response = ask(trial, HOST, "/", *fields, "Range: bytes=0-0")
        return re.search(r"/(\d+)", response.getheader("Content-Range", ""))

    _size_tells(trial, size_of)
