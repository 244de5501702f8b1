"""The tests' S3 server as a host of the small internet, behind TLS."""

import select
import socket
from contextlib import contextmanager

from tests.support.seaweedfs import SeaweedFS
from tests.support.testbed import addresses
from tests.support.testbed.listening import Listening
from tests.support.testbed.web import server_context

HOST = "api.test:8333"


@contextmanager
def s3_host(internet):
    """Gives the server, whose `env` has the key that it takes."""
    context = server_context(internet.web.certificate, ["http/1.1"])

    def relay(connection):
        with internet.hosts.entered():
            inner = socket.create_connection(("127.0.0.1", int(server.endpoint.split(":")[2])))
        with inner, context.wrap_socket(connection, server_side=True) as outer:
            while True:
                ready = [outer] if outer.pending() else select.select([inner, outer], [], [])[0]
                for source in ready:
                    if not (data := source.recv(1 << 16)):
                        return
                    (inner if source is outer else outer).sendall(data)

    with SeaweedFS(internet.hosts.path) as server, Listening() as listening:
        with internet.hosts.entered():
            listening.tcp(addresses.API, int(HOST.split(":")[1]), relay)
        yield server
