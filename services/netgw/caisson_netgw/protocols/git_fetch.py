"""A git fetch over HTTP, as far as a recording needs to read it. See gitprotocol-v2(5)."""

import re
import zlib

from caisson_netgw.protocols.git import PKT_LENGTH, pkt_line
from caisson_netgw.protocols.syntax import BadMessage

# Capabilities come first: each on a line in version 2, and on the first `want` before that.
_FIRST_LINES = 32
_OWN_LINE = re.compile(rb"(agent|session-id)=[^\n]*\n?")
_ON_WANT = re.compile(rb" (agent|session-id)=[^ \n]*")
_END = re.compile(rb"(0000|NAK\n|ACK [0-9a-f]{40,64}( [a-z]+)?\n)\Z")
END_BYTES = 128


def gunzipped(body: bytes, limit: int) -> bytes:
    decoder = zlib.decompressobj(16 + zlib.MAX_WBITS)
    try:
        plain = decoder.decompress(body, limit + 1)
    except zlib.error:
        raise BadMessage("is not valid gzip") from None
    if len(plain) <= limit and (not decoder.eof or decoder.unused_data):
        raise BadMessage("is not valid gzip")
    return plain


def without_agent(body: bytes) -> bytes:
    """The same request from any version of git. What is not understood stays as it is."""
    kept, at = [], 0
    for _ in range(_FIRST_LINES):
        size = int(body[at : at + 4], 16) if PKT_LENGTH.match(body, at) else 0
        if size <= 4 or at + size > len(body):
            break
        line, at = body[at + 4 : at + size], at + size
        if line.startswith(b"want "):
            line = _ON_WANT.sub(b"", line)
        if not _OWN_LINE.fullmatch(line):
            kept.append(pkt_line(line))
    return b"".join([*kept, body[at:]])


def ends_whole(end: bytes) -> bool:
    """Given a response's last bytes. A server that fails half-way has already said 200."""
    return bool(_END.search(end))
