"""Three sites on loopback, each with an authority of its own."""

import ssl
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import pytest

from caisson_netgw.guest_trust.guest_files import trust_for
from tests.support.openssl import certificate
from tests.support.testbed.as_guest import as_trust


class Site(NamedTuple):
    url: str
    pem: bytes
    der: bytes


class _Hello(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/plain")
        self.send_header("Content-Length", "7")
        self.end_headers()
        self.wfile.write(b"reached")


@pytest.fixture(scope="package")
def sites(tmp_path_factory):
    """`public` stands for any host that is not decrypted, and `own` for an image's private one."""
    folder, found = tmp_path_factory.mktemp("sites"), {}
    with ExitStack() as stack:
        for name in ("gateway", "public", "own"):
            signer = certificate(folder, name)
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(
                certificate(folder, "leaf", signer=signer, names="DNS:localhost")
            )
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), _Hello))
            server.socket = context.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, args=[0.02]).start()
            stack.callback(server.shutdown)
            pem = (folder / f"{name}.crt").read_text()
            url = f"https://localhost:{server.server_port}/"
            found[name] = Site(url, pem.encode(), ssl.PEM_cert_to_DER_cert(pem))
        yield found


@pytest.fixture(scope="package")
def trust(sites):
    return as_trust(trust_for(sites["gateway"].pem))._replace(public_roots_pem=sites["public"].pem)
