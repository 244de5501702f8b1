"""A web server on loopback that notes the credentials which reach it."""

import random
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HOST = "origin.test"
PAGE = random.Random(0).randbytes(12_000).hex().encode()


class Origin(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.authorizations.append(self.headers["authorization"])
        self.send_response(200)
        self.send_header("content-length", str(len(PAGE)))
        self.end_headers()
        self.wfile.write(PAGE)

    def log_message(self, *_):
        pass


@contextmanager
def origin(certificate=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Origin) as server:
        server.authorizations = []
        server.address = f"{HOST}:{server.server_port}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server
        finally:
            server.shutdown()
