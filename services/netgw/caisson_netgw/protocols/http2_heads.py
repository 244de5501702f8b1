"""HTTP/2 header lists, to and from heads. What passes here is also safe to write as HTTP/1.1."""

import re
from collections.abc import Iterable, Sequence

from caisson_netgw.protocols.http import HOP_BY_HOP, Field, HttpRequest, HttpResponse, field
from caisson_netgw.protocols.syntax import (
    MAX_FIELDS,
    TARGET,
    TEXT,
    TOKEN,
    BadMessage,
    declared_length,
)

Headers = Sequence[tuple[bytes, bytes]]

_TOKEN = re.compile(TOKEN)
_TARGET = re.compile(TARGET)
_TEXT = re.compile(TEXT)
_STATUS = re.compile(rb"[1-9]\d\d")


def to_request(headers: Headers, scheme: bytes, *, ended: bool) -> HttpRequest:
    pseudo, fields = _split(headers, (b":method", b":scheme", b":authority", b":path"))
    method = pseudo.get(b":method", b"")
    authority = pseudo.get(b":authority")
    target = (authority if method == b"CONNECT" else pseudo.get(b":path")) or b""
    if not _TOKEN.fullmatch(method) or not _TARGET.fullmatch(target):
        raise BadMessage("has a malformed :method or :path")
    if method != b"CONNECT" and (pseudo.get(b":scheme") != scheme or target[:1] not in b"/*"):
        raise BadMessage("has a :scheme or :path that does not fit its connection")
    if authority is not None:
        # A Host that differs stays, so that the request has two and is refused.
        others = [each for each in fields if each[:2] != (b"host", authority)]
        fields = [field(b"Host", authority), *others]
    request = HttpRequest(method, target, b"2", fields)
    if not HOP_BY_HOP.isdisjoint(request.values):
        raise BadMessage("has a header that HTTP/2 forbids")
    request.length = declared_length(request)
    request.has_body = not ended
    if ended and request.length:
        raise BadMessage("ends before its Content-Length")
    return request


def to_response(headers: Headers, method: bytes, *, ended: bool) -> HttpResponse:
    pseudo, fields = _split(headers, (b":status",))
    status = pseudo.get(b":status", b"")
    if not _STATUS.fullmatch(status):
        raise BadMessage("has a malformed :status")
    response = HttpResponse(int(status), b"", b"2", fields)
    response.has_body = not ended and response.may_have_body(method)
    if response.has_body:
        response.length = declared_length(response)
    return response


def to_trailers(headers: Headers) -> list[Field]:
    return _split(headers, ())[1]


def from_request(request: HttpRequest, scheme: bytes) -> Headers:
    return [
        (b":method", request.method),
        (b":scheme", scheme),
        (b":authority", request.values[b"host"]),
        (b":path", request.target),
        *from_fields(request.fields, [b"host"]),
    ]


def from_response(response: HttpResponse) -> Headers:
    local = [b"te", *response.tokens(b"connection")]
    return [(b":status", b"%d" % response.status), *from_fields(response.fields, local)]


def from_fields(fields: list[Field], without: Iterable[bytes] = ()) -> Headers:
    left_out = HOP_BY_HOP.union(without)
    return [(name, value) for name, value, _ in fields if name not in left_out]


def _split(headers: Headers, known: Sequence[bytes]) -> tuple[dict[bytes, bytes], list[Field]]:
    if len(headers) > MAX_FIELDS:
        raise BadMessage(f"has more than {MAX_FIELDS} headers")
    pseudo: dict[bytes, bytes] = {}
    fields: list[Field] = []
    for name, value in headers:
        if not _TEXT.fullmatch(value):
            raise BadMessage("has a control character in a header")
        if name in known and name not in pseudo and not fields:
            pseudo[name] = value
        elif _TOKEN.fullmatch(name) and name == name.lower():
            fields.append(field(name, value.strip()))
        else:
            raise BadMessage("has a header name that is malformed, repeated or out of place")
    return pseudo, fields
