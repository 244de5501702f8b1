"""Which responses a recording holds, and in what form."""

import re
from collections.abc import Iterable
from ipaddress import ip_address

from google.protobuf.message import DecodeError

from caisson_lib.policy.hosts import Address
from caisson_netgw.policy.refusal import failed
from caisson_netgw.protocols import syntax
from caisson_netgw.protocols.http import HOP_BY_HOP, HttpRequest, HttpResponse
from caisson_proto.netgw.v1.recorded_pb2 import RecordedHead

FORMAT_VERSION = 1
# Answers, as opposed to failures that may pass.
_STATUSES = (200, 203, 204, 300, 301, 302, 303, 307, 308, 404, 410)
_SESSION = (b"set-cookie", b"set-cookie2", b"authentication-info", b"proxy-authentication-info")
_ONE_RANGE = re.compile(rb"bytes=(\d{0,18})-(\d{0,18})")


def is_recordable(request: HttpRequest, response: HttpResponse, *, has_login: bool) -> bool:
    if response.ends_by_closing:
        return False
    if response.values.get(b"content-type", b"").lower().startswith(b"text/event-stream"):
        return False
    if response.status == 401:  # git and registries' clients wait for one before they log in.
        return not has_login
    if response.status == 206:
        return b"range" in request.values
    return response.status in _STATUSES


def drop_session(response: HttpResponse) -> None:
    """Also from the sandbox that records, or no replay would repeat its later requests."""
    response.drop(*_SESSION)


def encode(response: HttpResponse, method: bytes, addresses: Iterable[Address | None]) -> bytes:
    kept = HttpResponse(response.status, response.reason or b" ", b"1.1", response.fields)
    kept.drop(*HOP_BY_HOP, *response.tokens(b"connection"), b"trailer", *_SESSION)
    if response.may_have_body(method):
        kept.drop(b"content-length")
        kept.set_length(response.length if response.has_body else 0)
    head = RecordedHead(format_version=FORMAT_VERSION, head=syntax.format_response(kept))
    head.addresses.extend(sorted(str(address or "") for address in addresses))
    return head.SerializeToString()


def decode(stored: bytes, method: bytes) -> tuple[HttpResponse, list[Address | None]]:
    try:
        head = RecordedHead.FromString(stored)
        if head.format_version > FORMAT_VERSION:
            raise failed("The recording is of a newer format. Upgrade Caisson on this worker.")
        addresses = [ip_address(text) if text else None for text in head.addresses]
        return syntax.parse_response(head.head, method), addresses
    except (DecodeError, ValueError, syntax.BadMessage):
        raise failed("The recorded response cannot be read. Delete the recording.") from None


def narrow(request: HttpRequest, response: HttpResponse) -> int:
    """Makes a whole response the part that was asked for, and gives that part's offset.

    Where that is not plain it stays whole, which HTTP allows.
    """
    wanted, size = _ONE_RANGE.fullmatch(request.values.get(b"range", b"")), response.length
    if not (wanted and size and response.status == 200 and any(wanted.groups())):
        return 0
    validators = None, response.values.get(b"etag"), response.values.get(b"last-modified")
    if (condition := request.values.get(b"if-range")) not in validators:
        return 0
    first, last = wanted.groups()
    start = int(first) if first else max(0, size - int(last))
    end = min(size, int(last) + 1) if first and last else size
    if start >= end or (condition or b"").startswith(b"W/"):
        return 0
    response.status, response.reason = 206, b" Partial Content"
    response.put(b"Content-Range", b"bytes %d-%d/%d" % (start, end - 1, size))
    response.drop(b"content-md5", b"content-digest")
    response.set_length(end - start)
    return start
