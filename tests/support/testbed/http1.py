"""A careless HTTP/1.1 server. A strict one would hide the gateway's faults."""

import re

from tests.support.testbed.messages import Request


def serve(stream, respond):
    try:
        while request := _read(stream):
            _write(stream, request, respond(request))
            if request.header("connection").lower() == "close":
                return
    except ValueError:
        stream.send(b"HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\n\r\n")


def _line(stream):
    return stream.reader.readline().decode("latin-1").rstrip("\r\n")


def _fields(stream):
    """A lone CR or LF ends a line, and space around a name is ignored."""
    lines = [part for line in iter(lambda: _line(stream), "") for part in line.split("\r")]
    return [tuple(part.strip() for part in line.partition(":")[::2]) for line in lines]


def _read(stream):
    start = _line(stream) or _line(stream)
    if not start:
        return None
    method, target, version = start.split()
    request = Request(stream.address, stream.tls, version, method, target, _fields(stream))
    if request.header("expect").lower() == "100-continue":
        stream.send(b"HTTP/1.1 100 Continue\r\n\r\n")
    # Servers differ in which of the two they believe, so a request may pick.
    by_length = request.header("x-believe") == "content-length"
    if "chunked" in request.header("transfer-encoding").lower() and not by_length:
        while size := int(re.match("[0-9a-fA-F]*", _line(stream))[0], 16):
            _take(stream, request, size)
            _line(stream)
        request.headers += _fields(stream)
    else:
        _take(stream, request, int(request.header("content-length") or 0))
    return request


def _take(stream, request, size):
    while size > 0 and (data := stream.reader.read(min(size, 1 << 20))):
        request.add(data)
        size -= len(data)


def _block(start, fields):
    lines = [start, *(f"{name}: {value}" for name, value in fields.items()), "", ""]
    return "\r\n".join(lines).encode("latin-1")


def _write(stream, request, response):
    if response.early_hints:
        stream.send(_block("HTTP/1.1 103 Early Hints", response.early_hints))
    start = f"HTTP/1.1 {response.status} {response.reason}"
    if response.sized:
        head = _block(start, response.headers | {"Content-Length": len(response.body)})
        stream.send(head if request.sent_method == "HEAD" else head + response.body)
        return
    stream.send(_block(start, response.headers | {"Transfer-Encoding": "chunked"}))
    for piece in response.pieces:
        stream.send(b"%x\r\n%s\r\n" % (len(piece), piece))
    stream.send(_block("0", response.trailers))
