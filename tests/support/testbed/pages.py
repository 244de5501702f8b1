"""What every ordinary test site serves."""

import gzip
import lzma
import random
import re
import threading
import zlib
from collections import defaultdict

import brotli
import zstandard

from tests.support.testbed.messages import Response

MEBIBYTE = random.Random(0).randbytes(1 << 20)
CODINGS = {
    "gzip": (gzip.compress, gzip.decompress),
    "deflate": (zlib.compress, zlib.decompress),
    "br": (brotli.compress, brotli.decompress),
    "zstd": (zstandard.compress, lambda data: zstandard.decompress(data, 1 << 24)),
    # No registry lists this one, so no gateway can be expected to read it.
    "xz": (lzma.compress, lzma.decompress),
}
# Enough like text that every coding really compresses it, and leaves none of it readable.
_PADDING = b"".join(b"line %d of the padding\n" % n for n in range(200))
_SCRIPTED = b"""<!doctype html><body><script>
fetch("/hello").then(r => r.text()).then(text => { document.body.textContent = text })
</script>"""


class Pages:
    def __init__(self):
        self._kept = {}
        self._gates = defaultdict(threading.Event)
        self._published = {}

    def publish(self, path, body, kind):
        self._published[path] = (body, kind)

    def release(self, gate):
        """Lets `/events?gate=...` send its second event and end."""
        self._gates[gate].set()

    def __call__(self, request):
        query = request.query
        match request.path:
            case "/echo":
                return _echo(request, request.header(query.get("of", "authorization")))
            case "/keep":
                self._kept[query["key"]] = request.header("authorization")
                return Response()
            case "/kept":
                return _echo(request, self._kept.get(query["key"], ""))
            case "/redirect":
                return Response(status=307, headers={"Location": query["to"]})
            case "/events":
                events = _events(self._gates[query["gate"]])
                return Response(events, headers={"Content-Type": "text/event-stream"})
            case "/large":
                return Response(MEBIBYTE for _ in range(int(query["mebibytes"])))
            case "/digest":
                return Response(request.digest.hexdigest().encode())
            case "/scripted":
                return Response(_SCRIPTED, headers={"Content-Type": "text/html"})
            case path if path in self._published:
                body, kind = self._published[path]
                return Response(body, headers={"Content-Type": kind})
        return Response(f"hello from {request.site}".encode())


def _events(gate):
    yield b"data: first\n\n"
    gate.wait(900)
    yield b"data: second\n\n"


def _echo(request, text):
    """Sends text back, in the part of the response and the coding that the query asks for."""
    query = request.query
    match query.get("in"):
        case "header":
            return Response(headers={"X-Echo": text})
        case "reason":
            return Response(reason=text)
        case "hint":
            return Response(early_hints={"X-Echo": text})
        case "trailer":
            return Response([b"see the trailer"], trailers={"X-Echo": text})
    body, headers = text.encode("latin-1"), {"Content-Type": "text/plain"}
    if codings := query.get("coding"):
        body = _PADDING + body + _PADDING
        for coding in codings.split(","):
            body = CODINGS[coding][0](body)
        headers["Content-Encoding"] = codings
    if wanted := request.header("range") or request.header("request-range"):
        return _ranges(body, wanted, headers)
    return Response([bytes([byte]) for byte in body] if "drip" in query else body, headers=headers)


def _ranges(body, wanted, headers):
    spans = [(int(a), min(int(b), len(body) - 1)) for a, b in re.findall(r"(\d+)-(\d+)", wanted)]
    parts = [(f"bytes {a}-{b}/{len(body)}", body[a : b + 1]) for a, b in spans if a <= b]
    if not parts:
        return Response(status=416)
    if len(parts) == 1:
        return Response(parts[0][1], 206, headers | {"Content-Range": parts[0][0]})
    joined = b"".join(
        b"--part\r\nContent-Range: %s\r\n\r\n%s\r\n" % (span.encode(), data) for span, data in parts
    )
    kind = {"Content-Type": "multipart/byteranges; boundary=part"}
    return Response(joined + b"--part--\r\n", 206, headers | kind)
