"""What the gateway sends a guest is the response that it searched, to h11 and to llhttp alike."""

import httptools

from caisson_netgw.protocols.http1 import Http1Guest, Http1Origin
from caisson_netgw.protocols.syntax import BadMessage
from tests.support.fuzz import http1
from tests.support.fuzz.http1 import MemoryStream, agree, at_once, by_h11, by_llhttp, relay

WORDS = http1.WORDS
SEEDS = [
    b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok",
    b"HTTP/1.1 200 OK\r\nContent-Length: 2, 2\r\n\r\nok",
    b"HTTP/1.0 200\nFolded: a\n b\n\nuntil the end",
    b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\nSum: 1\r\n\r\n",
    b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\nHTTP/1.1 304 \r\nContent-Length: 9\r\n\r\n",
]
FOUND = [
    b"HTTP/1.1 199 \r\nTransfer-Encoding: x\r\n\r\nHTTP/1.1 304 \r\n\r\n",
    b"HTTP/1.1 199 \r\nContent-Length: 5\r\n\r\nHTTP/1.1 304 \r\n\r\n",
    b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\t\r\n\r\n2\r\nok\r\n0\r\n\r\n",
]


async def forwarded(data, step, method):
    """The responses as the gateway saw them, and what it sent on."""
    guest = Http1Guest(MemoryStream(b"%s / HTTP/1.1\r\nHost: a.test\r\n\r\n" % method))
    origin = Http1Origin(MemoryStream(data, step))
    origin.send(await guest.next_request())
    messages = []
    try:
        while not guest.answered:
            response = await origin.response()
            if response.status == 101:
                return None
            guest.respond(response)
            messages.append(await relay(response.status, response, origin, guest))
        await guest.finish(origin.trailers)
    except (BadMessage, ConnectionError):
        return None
    return messages, guest.stream.sent, response


def check(data):
    for method in (b"HEAD", b"GET"):
        whole, slow = (at_once(forwarded(data, n, method)) for n in (1 << 20, 1 + len(data) % 7))
        assert (whole and whole[0]) == (slow and slow[0])
        if whole:
            agree(whole[0], by_h11(slow[1], method))
    # llhttp cannot be told that the request was a HEAD, nor that the connection has ended.
    if whole:
        messages, sent, last = whole
        if last.has_body and last.length is None and b"transfer-encoding" not in last.values:
            messages[-1].complete = False
        agree(messages, by_llhttp(sent, httptools.HttpResponseParser))
    return bool(whole)
