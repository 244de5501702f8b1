"""As much of S3 as the store uses, on loopback, with a set delay and bandwidth for reads."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

from caisson_vmm.store.buckets.base import Bucket, Entry

NAME = "bench"
_PIECE_BYTES = 256 << 10


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, bucket: Bucket, delay: float, bytes_per_second: float) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.bucket, self.delay = bucket, delay
        self._rate = bytes_per_second
        self._lock = threading.Lock()
        self._busy_until = 0.0

    def transmit(self, size: int) -> None:
        """All responses share one line."""
        with self._lock:
            self._busy_until = end = max(self._busy_until, time.monotonic()) + size / self._rate
        time.sleep(max(end - time.monotonic(), 0))

    def handle_error(self, *_: object) -> None:
        """A worker that is stopped hangs up in mid-answer."""


def _listed(entry: Entry) -> str:
    date = datetime.fromtimestamp(entry.modified, UTC).isoformat()
    fields = f"<Key>{escape(entry.key)}</Key><Size>{entry.size}</Size>"
    return f"<Contents>{fields}<LastModified>{date}</LastModified></Contents>"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    @property
    def _key(self) -> str:
        return unquote(urlsplit(self.path).path).removeprefix(f"/{NAME}").lstrip("/")

    def do_HEAD(self) -> None:
        self._answer(self.server.bucket.stat(self._key))

    def do_GET(self) -> None:
        bucket = self.server.bucket
        if self._key:
            self._answer(bucket.stat(self._key), bucket.get(self._key) or b"")
            return
        found = "".join(map(_listed, bucket.list(parse_qs(urlsplit(self.path).query)["prefix"][0])))
        self._done(f"<ListBucketResult>{found}</ListBucketResult>".encode())

    def do_PUT(self) -> None:
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if not (source := self.headers.get("x-amz-copy-source")):
            self.server.bucket.put(self._key, body)
            self._done(b"")
        elif self.server.bucket.copy(unquote(source).lstrip("/").partition("/")[2], self._key):
            self._done(b'<CopyObjectResult><ETag>"0"</ETag></CopyObjectResult>')
        else:
            self._answer(None)

    def do_DELETE(self) -> None:
        self.server.bucket.delete(self._key)
        self._done(b"")

    def log_message(self, *_: object) -> None:
        pass

    def _done(self, body: bytes) -> None:
        self._answer(Entry("", len(body), time.time()), body)

    def _answer(self, entry: Entry | None, body: bytes = b"") -> None:
        time.sleep(self.server.delay)
        self.send_response(200 if entry else 404)
        self.send_header("content-length", str(entry.size if entry else 0))
        self.send_header("last-modified", formatdate(entry.modified if entry else 0, usegmt=True))
        self.send_header("etag", '"0"')
        self.end_headers()
        for start in range(0, len(body) if entry else 0, _PIECE_BYTES):
            self.server.transmit(len(piece := memoryview(body)[start : start + _PIECE_BYTES]))
            self.wfile.write(piece)


@contextmanager
def slow_bucket(bucket: Bucket, delay: float, bytes_per_second: float) -> Iterator[str]:
    """Gives its endpoint. It takes any credentials."""
    with _Server(bucket, delay, bytes_per_second) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
