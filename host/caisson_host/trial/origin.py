"""An HTTPS server on loopback, for the trial's sandbox to reach through the gateway."""

import secrets
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from caisson_host.trial.certificates import Authority

ADDRESS = "127.0.0.1"
# Both lead here, so only the sandbox's policy keeps it from the second.
ALLOWED = "allowed.trial.test"
FORBIDDEN = "forbidden.trial.test"


class Origin(ThreadingHTTPServer):
    def __init__(self, folder: Path) -> None:
        super().__init__((ADDRESS, 0), _Handler)
        authority = Authority(folder, "trial")
        self.root = authority.root
        self.page = secrets.token_hex(32 << 10)
        # Of each request, in order.
        self.authorizations: list[str] = []
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(authority.issue([ALLOWED, FORBIDDEN]))
        self.socket = context.wrap_socket(
            self.socket, server_side=True, do_handshake_on_connect=False
        )

    def handle_error(self, *_: object) -> None:
        """The sandbox's side of a broken connection is what the trial reports."""


class _Handler(BaseHTTPRequestHandler):
    server: Origin

    def do_GET(self) -> None:
        self.server.authorizations.append(self.headers.get("authorization", ""))
        self.send_response(200)
        self.send_header("content-length", str(len(self.server.page)))
        self.end_headers()
        self.wfile.write(self.server.page.encode())

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def serving(folder: Path) -> Iterator[Origin]:
    with Origin(folder) as origin:
        threading.Thread(target=origin.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield origin
        finally:
            origin.shutdown()
