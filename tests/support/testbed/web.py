"""The web server behind every test site. Like a CDN, it routes by Host, whatever the SNI was."""

import io
import ssl

from caisson_host.trial.certificates import Authority
from tests.support.testbed import addresses, http1, http2

# Offers no HTTP/2, so the gateway has to translate for a client that does.
HTTP1_ONLY = "wiki.test"


def server_context(certificate, protocols=("h2", "http/1.1")):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    context.set_alpn_protocols(list(protocols))
    return context


class _Stream(io.RawIOBase):
    def __init__(self, connection, ledger):
        self.address = connection.getsockname()[0]
        self.tls = isinstance(connection, ssl.SSLSocket)
        self.send = connection.sendall
        self._connection = connection
        self._record = ledger.record(self.address)
        self.reader = io.BufferedReader(self, 1 << 16)

    def readable(self):
        return True

    def readinto(self, buffer):
        size = self._connection.recv_into(buffer)
        self._record(buffer[:size])
        return size


class Web:
    def __init__(self, folder, ledger, respond):
        self._ledger = ledger
        self._respond = respond
        self.authority = Authority(folder, "testbed")
        self.certificate = self.authority.issue([*addresses.NAMES, "*.wild.test"])
        self._context = server_context(self.certificate)
        self._context.sni_callback = self._choose_certificate
        self._http1 = server_context(self.certificate, ["http/1.1"])
        self.bad_certificates = {
            "untrusted.test": server_context(Authority(folder, "other").issue(["untrusted.test"])),
            "expired.test": server_context(self.authority.issue(["expired.test"], expired=True)),
            "misnamed.test": server_context(self.authority.issue(["forbidden.test"])),
        }

    def plain(self, connection):
        stream = _Stream(connection, self._ledger)
        speaks = http2 if stream.reader.peek(4).startswith(b"PRI ") else http1
        speaks.serve(stream, self._answer)

    def secure(self, connection):
        with self._context.wrap_socket(connection, server_side=True) as decrypted:
            self.plain(decrypted)

    def _choose_certificate(self, connection, name, _):
        if chosen := {HTTP1_ONLY: self._http1, **self.bad_certificates}.get(name):
            connection.context = chosen

    def _answer(self, request):
        self._ledger.record_request(request)
        return self._respond(request)
