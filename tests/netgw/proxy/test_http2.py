"""HTTP/2 and gRPC, to origins that speak it and to one that does not."""

import hashlib
import queue
import random
import socket
import threading
from contextlib import contextmanager, suppress

import grpc
import pytest
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from hyperframe.frame import GoAwayFrame

from tests.support.gateway import PATIENCE
from tests.support.policies import rule
from tests.support.testbed.pages import MEBIBYTE
from tests.support.testbed.web import HTTP1_ONLY


class Peer:
    def __init__(self, connection, *, client=True):
        self.socket = connection
        self.h2 = H2Connection(
            H2Configuration(
                client, validate_outbound_headers=False, normalize_outbound_headers=False
            )
        )
        self.h2.initiate_connection()
        self._events = []

    def request(self, path="/", authority="api.test", *extra):
        number = self.h2.get_next_available_stream_id()
        pseudo = {":method": "GET", ":scheme": "https", ":authority": authority, ":path": path}
        self.h2.send_headers(number, [*pseudo.items(), *extra], end_stream=True)
        self.flush()
        return number

    def flush(self):
        self.socket.sendall(self.h2.data_to_send())

    def wait(self, kind, number):
        while True:
            for event in self._events:
                if isinstance(event, kind) and event.stream_id == number:
                    self._events.remove(event)
                    return event
            self.flush()
            data = self.socket.recv(65536)
            assert data
            self._events += self.h2.receive_data(data)

    def status(self, number):
        return int(dict(self.wait(events.ResponseReceived, number).headers)[b":status"])


@pytest.mark.parametrize("host", ["api.test", HTTP1_ONLY])
def test_large_bodies_pass_both_ways(rig, guest, host, tmp_path):
    box = guest(host, secret=host)
    body = box.curl(f"https://{host}/large?mebibytes=12", "--http2", "-w", "%{http_version}")
    assert body == MEBIBYTE * 12 + b"2"
    upload = random.Random(1).randbytes(6_000_000)
    (tmp_path / "upload").write_bytes(upload)
    digest = box.curl(f"https://{host}/digest?{box.id}", "--http2", "-T", tmp_path / "upload")
    assert digest.decode() == hashlib.sha256(upload).hexdigest()
    version = rig.internet.ledger.marked(box.id)[0].version
    assert version == ("HTTP/1.1" if host == HTTP1_ONLY else "HTTP/2")


def test_http2_in_the_clear(guest):
    box = guest("api.test")
    reply = box.curl(
        "http://api.test/", "--http2-prior-knowledge", "-w", " %{http_version}", port=80
    )
    assert reply == b"hello from api.test 2"


@pytest.mark.parametrize("host", ["api.test", HTTP1_ONLY])
def test_each_stream_is_checked_and_costs_only_itself(rig, guest, host):
    box = guest(host)
    client = Peer(box.tls(host, protocols=["h2"]))
    bad = f"/{box.id}"
    wanted = {
        client.request("/", host): 200,
        client.request(bad, "rival.test"): 403,
        client.request(bad, host, ("host", "rival.test")): 400,
        client.request(bad, host, ("x", "1\r\nhost: rival.test")): 400,
        client.request(bad, host, ("transfer-encoding", "chunked")): 400,
        client.request(f"{bad} HTTP/1.1", host): 400,
        client.request(f"https://{host}{bad}", host): 400,
        **{client.request("/", host): 200 for _ in range(20)},
    }
    assert {number: client.status(number) for number in wanted} == wanted
    assert not rig.internet.ledger.marked(bad)


def test_a_stalled_stream_holds_up_no_other_and_can_be_forbidden(guest):
    box = guest(HTTP1_ONLY)
    client = Peer(box.tls(HTTP1_ONLY, protocols=["h2"]))
    client.h2.increment_flow_control_window(1 << 20)
    stalled = client.request("/large?mebibytes=1000", HTTP1_ONLY)
    assert client.status(stalled) == 200
    assert client.wait(events.DataReceived, client.request("/hello", HTTP1_ONLY)).data
    box.set_policy(rule(HTTP1_ONLY, paths=["/hello"]))
    client.wait(events.StreamReset, stalled)
    assert client.status(client.request("/hello", HTTP1_ONLY)) == 200


def test_streams_finish_after_the_origin_says_goodbye(rig, guest):
    port, accept = rig.scripted(protocols=["h2"])
    client = Peer(guest(f"api.test:{port}").tls("api.test", port, protocols=["h2"]))
    first = client.request()
    origin = Peer(accept(), client=False)
    origin.wait(events.RequestReceived, 1)
    unheard = client.request()
    origin.wait(events.RequestReceived, 3)
    origin.socket.sendall(GoAwayFrame(last_stream_id=1).serialize())
    assert client.wait(events.StreamReset, unheard).error_code == 7
    origin.h2.send_headers(1, [(":status", "204")], end_stream=True)
    origin.flush()
    assert client.status(first) == 204
    cancelled = client.request()
    origin = Peer(accept(), client=False)
    origin.wait(events.RequestReceived, 1)
    client.h2.reset_stream(cancelled)
    client.flush()
    origin.wait(events.StreamReset, 1)


@contextmanager
def relayed(box, name):
    """gRPC connects from threads of its own, so it reaches the namespace through a Unix socket."""

    def relay(listener):
        with listener.accept()[0] as near, box.connect(name, 443) as far, suppress(OSError):
            back = threading.Thread(target=copy, args=(far, near), daemon=True)
            back.start()
            copy(near, far)

    def copy(source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)

    path = box.rig.netgw.home.runtime / box.id
    with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
        threading.Thread(target=relay, args=[listener], daemon=True).start()
        yield path


def test_grpc(rig, guest):
    box = guest(rule("grpc.test", paths=["/Test"]), secret="grpc.test")
    with relayed(box, "grpc.test") as path:
        channel = grpc.secure_channel(
            f"unix:{path}",
            grpc.ssl_channel_credentials(rig.root.read_bytes()),
            [("grpc.ssl_target_name_override", "grpc.test")],
        )
        outgoing = queue.Queue()
        call = channel.stream_stream("/Test/Shout")(
            iter(outgoing.get, None), PATIENCE, [("authorization", box.placeholder)]
        )
        for message in (b"ping", b"x" * 2_000_000):
            outgoing.put(message)
            assert next(call) == message.upper()
        outgoing.put(None)
        assert list(call) == [] and call.trailing_metadata() == (("messages", "2"),)
        assert rig.internet.ledger.saw(box.value)
        for method, code in (("/Test/Fail", "NOT_FOUND"), ("/Other/Call", "PERMISSION_DENIED")):
            with pytest.raises(grpc.RpcError, match=code):
                channel.unary_unary(method)(b"", PATIENCE)
        channel.close()
