"""What the gateway sends a host is the one request that it checked, to h11 and to llhttp alike."""

import httptools

from caisson_lib.policy import Host
from caisson_netgw.policy import request_checks
from caisson_netgw.policy.refusal import Refusal
from caisson_netgw.protocols.http1 import Http1Guest, Http1Origin
from caisson_netgw.protocols.syntax import BadMessage
from tests.support.fuzz import http1
from tests.support.fuzz.http1 import MemoryStream, agree, at_once, by_h11, by_llhttp, relay

WORDS = http1.WORDS
SEEDS = [
    b"GET /a?b HTTP/1.1\r\nHost: a.test\r\nAccept:  */* \r\n\r\n",
    b"POST http://a.test/ HTTP/1.0\r\nHost: a.test\r\nContent-Length: 3\r\n\r\nabcGET",
    b"PUT / HTTP/1.1\r\nHost: a.test\r\nTransfer-Encoding: chunked\r\n\r\n"
    b"2;x=y\r\nab\r\n01\r\nc\r\n0\r\nSum: 1\r\n\r\n",
    b"GET / HTTP/1.1\r\nHost: a.test\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n",
    b"POST / HTTP/1.1\r\nHost: a.test\r\nConnection: upgrade\r\nUpgrade: h2c\r\n"
    b"Content-Length: 18\r\n\r\nGET / HTTP/1.1\r\n\r\n",
]
FOUND = []
_HOST = Host("a.test")


async def forwarded(data, step):
    """The request as the gateway saw it, what it sent on, and what it left unread."""
    guest, origin = Http1Guest(MemoryStream(data, step)), Http1Origin(MemoryStream())
    try:
        if not (request := await guest.next_request()):
            return None
        request_checks.check_target(request, _HOST, 80, False)
        request_checks.check_authority(request.values.get(b"host"), _HOST, 80)
        request_checks.check_framing(request)
        request_checks.limit_upgrade(request)
        origin.send(request)
        message = await relay((request.method, request.target), request, guest, origin)
        request_checks.check_trailers(guest.trailers)
        await origin.finish(guest.trailers)
    except (BadMessage, Refusal):
        return None
    return message, origin.stream.sent, guest.stream.left


def check(data):
    whole, slow = (at_once(forwarded(data, step)) for step in (1 << 20, 1 + len(data) % 7))
    assert (whole and whole[::2]) == (slow and slow[::2])
    if whole:
        for sent in (whole[1], slow[1]):
            agree([whole[0]], by_h11(sent))
            agree([whole[0]], by_llhttp(sent, httptools.HttpRequestParser))
    return bool(whole)
