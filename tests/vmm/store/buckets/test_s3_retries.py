"""The real S3 service behind a relay that stalls, throttles, and has no bulk delete."""

import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from caisson_lib.base.errors import CaissonError
from caisson_lib.base.home import Home
from caisson_lib.settings import Settings
from caisson_vmm.store.buckets import s3
from caisson_vmm.store.buckets.check import check_bucket
from caisson_vmm.store.open import open_bucket
from caisson_vmm.store.parallel import in_parallel
from tests.support.size import only_full

TIMEOUT = 0.5
# More than the client's own retries.
THROTTLES = 6


class Relay(BaseHTTPRequestHandler):
    """Each request meets the next of the server's faults, if any is left."""

    def relay(self):
        server = self.server
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        server.requests.append(self.command)
        fault = server.faults.pop(0) if server.faults else None
        if fault == "stall":
            return server.ended.wait()
        if fault == "throttle":
            return self.error(503, "SlowDown")
        if fault == "no key":
            return self.error(404, "NoSuchKey")
        if self.command == "POST":
            return self.error(501, "NotImplemented")
        service = http.client.HTTPConnection(server.service)
        service.request(self.command, self.path, body, self.headers)
        with service.getresponse() as response:
            content = response.read()
        service.close()
        self.send_response_only(response.status)
        for name, value in response.getheaders():
            if name.lower() != "transfer-encoding":
                self.send_header(name, value)
        self.end_headers()
        if fault == "stall in the body":
            self.wfile.write(content[:1])
            return server.ended.wait()
        return self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def error(self, status, code):
        self.send_response_only(status)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(f"<Error><Code>{code}</Code></Error>".encode())


@pytest.fixture
def relay(seaweedfs):
    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as server:
        server.service = seaweedfs.endpoint.removeprefix("http://")
        server.faults, server.requests, server.ended = [], [], threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.ended.set()
        server.shutdown()


@pytest.fixture
def table(seaweedfs):
    return seaweedfs.settings()


@pytest.fixture
def opened(seaweedfs, table, relay, tmp_path):
    def through_relay(timeout=TIMEOUT, **options):
        endpoint = f"http://127.0.0.1:{relay.server_port}"
        store = table | {"endpoint": endpoint, "timeout_seconds": timeout}
        settings = Settings(home=Home(tmp_path), store=store)
        return open_bucket(settings, environment=seaweedfs.env, **options)

    return through_relay


@pytest.mark.parametrize("faults", [["stall"], ["throttle"] * THROTTLES], ids=["slow", "throttled"])
def test_every_kind_of_request_is_tried_again(relay, opened, faults):
    # Long enough that a busy machine does not add a timeout of its own.
    bucket = opened(1)
    for call, result in (
        (lambda: bucket.put("a/b", b"kept"), None),
        (lambda: bucket.copy("a/b", "a/c"), True),
        (lambda: bucket.delete("a/b"), None),
        (lambda: bucket.get("a/c"), b"kept"),
        (lambda: bucket.exists("a/b"), False),
        (lambda: [entry.key for entry in bucket.list("a")], ["a/c"]),
    ):
        relay.faults += faults
        assert call() == result
        assert not relay.faults


def test_a_download_that_stalls_midway_is_tried_again(seaweedfs, table, relay, opened):
    seaweedfs.bucket(table).put("a/b", b"kept")
    relay.faults += ["stall in the body"]
    assert opened(1).get("a/b") == b"kept"


def test_a_silent_store_costs_two_requests(relay, opened):
    relay.faults += ["stall"] * 3
    with pytest.raises(CaissonError, match="does not answer"):
        opened().put("a/b", b"x")
    assert relay.requests == ["PUT", "PUT"]


def test_a_store_that_only_throttles_is_reported(relay, opened):
    relay.faults += ["throttle"] * 1000
    with pytest.raises(CaissonError, match="status 503"):
        opened().put("a/b", b"x")


@pytest.mark.parametrize("faults", [["stall"], ["throttle"] * THROTTLES], ids=["slow", "throttled"])
def test_a_lease_check_keeps_its_own_deadline(relay, opened, faults):
    relay.faults += faults
    with pytest.raises(CaissonError):
        opened(timeout_seconds=TIMEOUT).exists("fences/worker.1")


def test_deletes_need_no_bulk_delete(relay, opened):
    bucket, keys = opened(10), [f"a/{number}" for number in range(40)]
    for key in keys:
        bucket.put(key, b"x")
    bucket.delete_all(keys[1:])
    assert [entry.key for entry in bucket.list("a")] == keys[:1]
    assert check_bucket(bucket) == ""
    relay.faults += ["no key"]
    bucket.delete("a/never")


@only_full
def test_a_listing_is_fetched_as_it_is_read_and_begins_again_if_it_breaks_off(
    seaweedfs, table, relay, opened, monkeypatch
):
    keys = [f"a/{number:04}" for number in range(1001)]
    direct = seaweedfs.bucket(table)
    in_parallel(lambda key: direct.put(key, b""), keys)
    listing = opened(10).list("a")
    seen = [next(listing).key]
    assert relay.requests == ["GET"]
    relay.faults += ["throttle"] * THROTTLES
    seen += [entry.key for entry in listing]
    assert not relay.faults and sorted(set(seen)) == keys

    monkeypatch.setattr(s3, "_LIST_RESTARTS", 0)
    listing = opened(10).list("a")
    next(listing)
    relay.faults += ["throttle"] * THROTTLES
    with pytest.raises(CaissonError, match="breaking off"):
        list(listing)
