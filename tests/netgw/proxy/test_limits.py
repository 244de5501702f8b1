"""What one sandbox can cost netgw."""

import zlib
from contextlib import ExitStack, suppress

from caisson_proto.api.v1 import audit_pb2 as audit
from tests.support.gateway import receive, remainder
from tests.support.testbed.ledger import eventually


def test_stalled_downloads_are_capped_small_and_leave_nothing_behind(rig, guest):
    box, neighbour = guest("api.test", secret="api.test"), guest("api.test")
    box.curl("https://api.test/large?mebibytes=4")
    memory, descriptors = rig.netgw.resident_bytes(), rig.netgw.descriptors()
    with ExitStack() as stack:
        connections = [stack.enter_context(box.tls("api.test")) for _ in range(64)]
        for connection in connections[:12]:
            connection.sendall(b"GET /large?mebibytes=9999 HTTP/1.1\r\nHost: api.test\r\n\r\n")
            receive(connection, 12)
        with suppress(ConnectionError):
            assert remainder(box.connect("api.test", 443)) == b""
        box.recorded(rule="connection-cap")
        assert neighbour.curl("https://api.test/") == b"hello from api.test"
        assert rig.netgw.resident_bytes() - memory < 24 << 20
        assert rig.netgw.descriptors() > descriptors + 64
    assert eventually(lambda: rig.netgw.descriptors() <= descriptors)


def test_a_compression_bomb_is_inflated_only_as_it_is_read(rig, guest):
    port, accept = rig.scripted()
    box = guest(f"api.test:{port}", secret=f"api.test:{port}")
    deflater = zlib.compressobj(wbits=-15)
    block = deflater.compress(bytes(1 << 20)) + deflater.flush(zlib.Z_FULL_FLUSH)
    bomb = zlib.compress(block * 4096)
    memory = rig.netgw.resident_bytes()
    with box.tls("api.test", port) as client:
        client.sendall(b"GET / HTTP/1.1\r\nHost: api.test\r\n\r\n")
        receive(origin := accept(), b"\r\n\r\n")
        head = (
            b"HTTP/1.1 200 OK\r\nContent-Encoding: deflate, deflate\r\nContent-Length: %d\r\n\r\n"
        )
        origin.sendall(head % len(bomb) + bomb)
        assert bytes(4096) in receive(client, 1 << 20)
        assert rig.netgw.resident_bytes() - memory < 32 << 20


def test_a_flood_of_refusals_is_counted_rather_than_recorded(guest):
    box = guest()
    with box.connect("", 80, "203.0.113.9") as connection:
        for _ in range(30):
            connection.sendall(b"GET / HTTP/1.1\r\nHost: api.test\r\n\r\n" * 100)
            received = b""
            while received.count(b"Caisson gateway") < 100:
                received += connection.recv(65536)

    def accounted():
        counted = sum(record.count for record in box.records(rule="audit-cap"))
        return counted and counted + len(box.records(outcome=audit.AUDIT_OUTCOME_DENIED))

    assert eventually(lambda: accounted() == 3000)
