"""An HTTPS proxy on port 443 in front of registries, which cuts, throttles and lies on request."""

import http.client
import socket
import ssl
import struct
import time
from collections.abc import Callable
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler

from tests.support.registry.server import handling

_CHUNK_BYTES = 1 << 16


@dataclass
class Request:
    """As it came, and what `Proxy.meddle` wants done with it."""

    method: str
    host: str
    path: str
    # With names in lower case.
    headers: dict
    # A status and headers, in place of the registry's reply.
    answer: tuple | None = None
    hidden_headers: tuple = ()
    # Ends the connection after this much of the body, or before the reply if it is -1.
    cut_after: int | None = None
    reset: bool = False
    bytes_per_second: float = float("inf")
    rewrite: Callable = lambda chunk: chunk
    status: int = 0
    sent: int = 0


@dataclass
class Proxy:
    requests: list = field(default_factory=list)
    meddle: Callable = lambda request: None

    def asked(self, method, part, host=None):
        return [
            each
            for each in self.requests
            if each.method == method and part in each.path and host in (None, each.host)
        ]


@contextmanager
def proxy(namespace, certificate, registries):
    """`registries` gives, for each host name, the namespace in which its registry listens."""
    state = Proxy()
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def handle(self):
            with suppress(OSError):
                super().handle()

        def do_GET(self):
            headers = {name.lower(): value for name, value in self.headers.items()}
            request = Request(self.command, headers["host"], self.path, headers)
            state.requests.append(request)
            state.meddle(request)
            if request.cut_after == -1:
                self.cut(request)
            elif request.answer:
                status, headers = request.answer
                self.begin(request, status, {"Content-Length": "0", **headers}.items())
            else:
                self.forward(request)

        do_HEAD = do_GET

        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.do_GET()

        def forward(self, request):
            upstream = http.client.HTTPSConnection("127.0.0.1", 5000, context=context)
            with closing(upstream):
                with registries[request.host].entered():
                    upstream.request(request.method, request.path, headers=request.headers)
                response = upstream.getresponse()
                self.begin(request, response.status, response.getheaders())
                limit = request.cut_after if response.status < 300 else None
                while chunk := request.rewrite(response.read(_CHUNK_BYTES)):
                    chunk = chunk if limit is None else chunk[: limit - request.sent]
                    time.sleep(len(chunk) / request.bytes_per_second)
                    request.sent += len(chunk)
                    self.wfile.write(chunk)
                    if request.sent == limit:
                        self.cut(request)
                        break

        def begin(self, request, status, headers):
            request.status = status
            self.send_response_only(status)
            for name, value in headers:
                if name.lower() not in request.hidden_headers:
                    self.send_header(name, value)
            self.end_headers()

        def cut(self, request):
            self.close_connection = True
            if request.reset:
                linger = struct.pack("ii", 1, 0)
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
                socket.close(self.connection.detach())

    with handling(namespace, certificate, 443, Handler):
        yield state
