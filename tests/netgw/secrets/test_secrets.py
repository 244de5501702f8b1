"""Values go only where they are bound, are counted, and do not come back."""

import base64
import gzip
import http.client
import random
import ssl
from concurrent.futures import ThreadPoolExecutor

import dns.rcode
import pytest
from websockets.asyncio.client import connect

from caisson_proto.api.v1 import audit_pb2 as audit
from tests.support.gateway import receive, remainder
from tests.support.testbed.ledger import eventually


def fetch(box, path, headers=None, host="api.test", port=443, method="GET"):
    client = http.client.HTTPConnection(host)
    client.sock = box.tls(host, port)
    client.request(method, path, headers={"Authorization": box.placeholder} | (headers or {}))
    return client


def answer(client):
    response = client.getresponse()
    response.body = response.read()
    client.close()
    return response


def test_a_value_goes_only_where_it_is_bound(rig, guest):
    binding = {"hosts": ["api.test"], "methods": ["GET"], "paths": ["/v1"]}
    box = guest("api.test", "api.test:8443", "docs.test", secret=binding)
    neighbour = guest("api.test", secret={"hosts": ["api.test"], "allow_guest_credentials": True})
    answer(fetch(box, "/v1/a", host="docs.test"))
    answer(fetch(box, "/v1/b", {"Host": "api.test:8443"}, port=8443))
    answer(fetch(box, "/v1/c", method="DELETE"))
    answer(fetch(box, "/v1/../d"))
    answer(fetch(neighbour, "/v1/e", {"Authorization": box.placeholder}))
    box.curl("http://api.test/v1/f", *box.bearer, port=80)
    assert len(rig.internet.ledger.marked(box.placeholder)) == 6
    answer(fetch(box, "/v1/g"))
    assert [request.path for request in rig.internet.ledger.marked(box.value)] == ["/v1/g"]
    assert [record.path for record in box.records(secrets=["TOKEN"], method="GET")] == ["/v1/g"]


def test_basic_credentials_are_injected_and_come_back_as_written(rig, guest):
    box = guest("api.test", secret="api.test")
    echoed = box.curl(f"https://api.test/echo?{box.id}", "-u", f"me:{box.placeholder}")
    sent = rig.internet.ledger.marked(box.id)[0].header("authorization")
    assert base64.b64decode(sent[6:]).decode() == f"me:{box.value}"
    assert base64.b64decode(echoed[6:]).decode() == f"me:{box.placeholder}"


def test_a_configured_header_replaces_the_guests(rig, guest):
    box = guest("api.test", secret={"hosts": ["api.test"], "header": "X-Key: Key {}"})
    echoed = box.curl(f"https://api.test/echo?of=x-key&{box.id}", "-H", "x-key: mine")
    assert echoed.decode() == f"Key {box.placeholder}"
    headers = rig.internet.ledger.marked(box.id)[0].headers
    assert [value for name, value in headers if name == "x-key"] == [f"Key {box.value}"]


@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
def test_echoes_come_back_as_the_placeholder(guest, version):
    box = guest("api.test", secret="api.test")
    queries = ["", "drip", "in=header", "in=hint", "in=trailer", "coding=gzip,br,zstd&drip"]
    queries += [f"coding={coding}" for coding in ("gzip", "deflate", "br", "zstd")]
    for query in queries + ["in=reason"] * (version == "--http1.1"):
        reply = box.curl(f"https://api.test/echo?{query}", *box.bearer, version, "-D-").decode()
        assert box.placeholder in reply and box.value not in reply, query
    unreadable = box.curl("https://api.test/echo?coding=xz", *box.bearer, version)
    assert b"cannot look for secrets" in unreadable


def test_a_kept_value_stays_hidden_from_later_and_partial_requests(rig, guest):
    box = guest("api.test", secret="api.test")
    answer(fetch(box, f"/keep?key={box.id}"))
    rig.vault.DeleteSecret(name="TOKEN", scope=box.scope)
    path, plain = f"/kept?key={box.id}", {"Authorization": "none"}
    assert box.curl(f"http://api.test{path}", port=80).decode() == box.placeholder
    parts = [
        answer(fetch(box, path, plain | {"Range": f"bytes={at}-{at + 3}"}))
        for at in range(0, 32, 4)
    ]
    assert [part.status for part in parts] == [206] * 7 + [416]
    assert parts[1].headers["Content-Range"] == "bytes 4-7/28"
    assert b"".join(part.body for part in parts).decode() == box.placeholder[:28]
    for header in ({"Range": "bytes=0-3,4-7"}, {"Request-Range": "bytes=0-3"}):
        whole = answer(fetch(box, path, plain | header))
        assert (whole.status, whole.body.decode()) == (200, box.placeholder)


@pytest.mark.parametrize("kind", ["application/json", "application/zip"])
def test_large_bodies_are_redacted_as_they_stream(rig, guest, kind):
    port, accept = rig.scripted()
    box = guest(f"api.test:{port}", secret=f"api.test:{port}")
    client = fetch(box, "/", port=port)
    receive(origin := accept(), b"\r\n\r\n")
    filler = random.Random(0).randbytes(300_000)
    body = filler + box.value.encode() + filler
    head = f"HTTP/1.1 200 OK\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n\r\n"
    with ThreadPoolExecutor() as pool:
        pool.submit(origin.sendall, head.encode() + body)
        response = answer(client)
    assert response.body == filler + box.placeholder[: len(box.value)].encode() + filler
    assert response.headers["Content-Length"] == str(len(body))


def test_a_small_compressed_body_with_no_value_is_untouched(rig, guest):
    port, accept = rig.scripted()
    box = guest(f"api.test:{port}", secret=f"api.test:{port}")
    client = fetch(box, "/", {"Accept-Encoding": "xz, gzip;q=0.5"}, port=port)
    origin = accept()
    assert b"Accept-Encoding: gzip;q=0.5\r\n" in receive(origin, b"\r\n\r\n")
    body = gzip.compress(b"nothing to hide")
    reply = b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: %d\r\n\r\n" % len(body)
    origin.sendall(reply + body)
    assert receive(client.sock, len(reply + body)) == reply + body


@pytest.mark.parametrize("path", ["/echo", "/echo?pieces"])
async def test_websocket_messages_are_redacted(guest, path):
    box = guest("socket.test", secret="socket.test")
    sock = box.connect("socket.test", 443)
    context = ssl.create_default_context(cafile=box.rig.root)
    headers = {"Authorization": box.placeholder}
    async with connect(
        f"wss://socket.test{path}", sock=sock, ssl=context, additional_headers=headers
    ) as ws:
        assert await ws.recv() == box.placeholder
        await ws.send(b"x" * 600_000 + box.value.encode())
        assert await ws.recv() == b"x" * 600_000 + box.placeholder[: len(box.value)].encode()


def test_a_budget_is_exact_and_a_rate_says_when_to_retry(rig, guest):
    box = guest("api.test", secret="api.test", budget=10)
    with ThreadPoolExecutor(50) as pool:
        statuses = list(pool.map(lambda _: answer(fetch(box, "/")).status, range(50)))
    assert sorted(statuses) == [200] * 10 + [429] * 40
    assert len(rig.internet.ledger.marked(box.value)) == 10
    assert len(box.records(outcome=audit.AUDIT_OUTCOME_LIMITED)) == 40
    box = guest("api.test", secret="api.test", rate="1/hour")
    first, second = answer(fetch(box, "/")), answer(fetch(box, "/"))
    assert (first.status, second.status) == (200, 429)
    assert 0 < int(second.headers["Retry-After"]) <= 3600


def test_rotation_binds_the_next_request_and_revocation_ends_a_stream(rig, guest):
    box = guest("api.test", secret="api.test")
    stream = fetch(box, f"/events?gate={box.id}").sock
    receive(stream, b"first\n\n\r\n")
    for number in range(3):
        rig.vault.RotateSecret(name="TOKEN", scope=box.scope, value=f"{number}-{box.id}")
        assert answer(fetch(box, "/echo")).body.decode() == box.placeholder
        assert len(rig.internet.ledger.marked(f"{number}-{box.id}")) == 1
    assert not box.records(outcome=audit.AUDIT_OUTCOME_DENIED)
    rig.vault.DeleteSecret(name="TOKEN", scope=box.scope)
    assert remainder(stream) == b""
    rig.internet.pages.release(box.id)


def test_with_the_vault_down_no_secret_goes_out_and_no_record_is_lost(rig, guest):
    box = guest("api.test", secret="api.test")
    answer(fetch(box, "/before"))
    late = guest()
    grant = {"policy": {"allow": [{"host": "api.test"}]}}
    with rig.vault.killed():
        rig.netgw.BindNetwork(sandbox_id=late.id, grant=grant)
        waiting = fetch(box, "/during")
        assert box.curl("https://api.test/plain") == b"hello from api.test"
        assert answer(waiting).status == 503
        assert late.query("api.test").rcode() == dns.rcode.SERVFAIL
    assert eventually(lambda: answer(fetch(box, "/after")).status == 200)
    assert [each.path for each in rig.internet.ledger.marked(box.value)] == ["/before", "/after"]
    assert eventually(lambda: late.query("api.test").answer)
    box.recorded(path="/plain")
