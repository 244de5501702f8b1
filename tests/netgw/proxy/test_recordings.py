"""Record and replay through a real gateway, scheduler and store."""

import gzip
import hashlib
import http.client
import secrets
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from caisson_proto.api.v1.audit_pb2 import AUDIT_OUTCOME_ALLOWED, AUDIT_OUTCOME_DENIED
from caisson_vmm.model.pages import SEGMENT
from caisson_vmm.store.manifests import CONTENT
from tests.support.gateway import receive, remainder
from tests.support.policies import rule
from tests.support.recordings import RecordingGuest, running_backend
from tests.support.testbed import addresses, dated, installs
from tests.support.testbed.as_guest import run_as_guest
from tests.support.testbed.ledger import eventually
from tests.support.testbed.pages import MEBIBYTE

RECORD, REPLAY = {"record": "deps"}, {"replay": "deps"}
BOTH = RECORD | REPLAY
STATUS = "-o", "/dev/null", "-w", "%{http_code}"


@pytest.fixture(scope="module")
def backend(rig, postgres, tmp_path_factory):
    with running_backend(rig, postgres.new_database(), tmp_path_factory.mktemp("store")) as backend:
        yield backend


@pytest.fixture
def scope():
    return secrets.token_hex(8)


@pytest.fixture
def sandbox(rig, backend, scope, guest):
    made = []

    def make(*allow, **options):
        made.append(RecordingGuest(rig, backend, scope, *allow or ["api.test"], **options))
        return made[-1]

    yield make
    for each in made:
        each.close()


@pytest.fixture
def token(rig, scope):
    value = f"tok_{secrets.token_hex(12)}"
    rig.vault.SetSecret(name="TOKEN", scope=scope, value=value, binding={"hosts": ["api.test"]})
    return value


@pytest.fixture
def origin(rig):
    """A port of api.test, the rule for it, and a function that takes its next request."""
    port, accept = rig.scripted()

    def take():
        connection = accept()
        return connection, receive(connection, b"\r\n\r\n")

    return port, f"api.test:{port}", take


def ask(box, port, path="/file", *fields, method="GET"):
    connection = box.tls("api.test", port)
    lines = [f"{method} {path} HTTP/1.1", f"Host: api.test:{port}", *fields, "", ""]
    connection.sendall("\r\n".join(lines).encode())
    return connection


def answer(connection):
    with connection:
        response = http.client.HTTPResponse(connection)
        response.begin()
        return response.status, response.read()


def held(backend, scope):
    (recording,) = backend.call("ListRecordings", caller=scope).recordings
    return recording.responses, recording.size_bytes


def stored(backend, scope):
    """All that the scope's recordings hold, decrypted."""
    query = """SELECT object_id FROM responses JOIN recordings r ON r.id = recording_id
        WHERE scope = $1 AND claimed_until IS NULL"""
    content = b""
    for (object_id,) in backend.wait(backend.cluster.sql(query, scope)):
        manifest = backend.objects.manifest(object_id)
        content += manifest.response_head
        for piece in manifest.files[CONTENT].segments:
            content += backend.objects.fetch_chunk(piece.digest, None)
    return content


@pytest.mark.parametrize("scheme", ["https", "http"])
def test_what_was_recorded_is_replayed_with_no_packet_and_a_miss_is_refused(
    rig, sandbox, scope, scheme
):
    url, port = f"{scheme}://api.test/{scope}", 443 if scheme == "https" else 80
    rig.internet.pages.publish(f"/{scope}", b"the first", "text/plain")
    recorder = sandbox(**RECORD)
    assert recorder.curl(url, port=port) == b"the first"
    rig.internet.pages.publish(f"/{scope}", b"the second", "text/plain")
    assert recorder.curl(url, port=port) == b"the second"

    player = sandbox(**REPLAY)
    for version in ("--http1.0", "--http1.1", "--http2"):
        assert player.curl(url, version, "-A", "curl/99", port=port) == b"the first"
    assert b"--record deps" in player.curl(f"{url}/new", port=port)
    assert player.curl(url, "-d", "x", *STATUS, port=port) == b"403"
    assert len(rig.internet.ledger.marked(scope)) == 2
    player.recorded(outcome=AUDIT_OUTCOME_ALLOWED, reason="Answered from a recording.")
    player.recorded(outcome=AUDIT_OUTCOME_DENIED, rule="replay", path=f"/{scope}/new")

    assert sandbox(**BOTH).curl(f"{url}/new", port=port) == b"hello from api.test"
    assert player.curl(f"{url}/new", port=port) == b"hello from api.test"


def test_a_name_is_not_looked_up_for_a_hit_or_a_miss(rig, sandbox, scope):
    sandbox(**RECORD)
    rules = "*.wild.test", f"tcp://{scope}.db.test:27017"
    player = sandbox(*rules, **REPLAY)
    assert player.curl(f"https://{scope}.wild.test/", *STATUS) == b"403"
    assert not player.query(f"{scope}.db.test", "TXT").answer
    rig.internet.settle()
    assert not rig.internet.ledger.saw(scope)
    recorder = sandbox(*rules, **RECORD)
    assert recorder.curl(f"https://{scope}.wild.test/", *STATUS) == b"200"
    recorder.query(f"{scope}.db.test", "TXT")
    rig.internet.settle()
    for below in ("\x04wild", "\x02db"):
        assert rig.internet.ledger.saw(scope + below, at=addresses.RESOLVER)


@pytest.mark.parametrize("size", [0, 1, 4096, 2 << 20, (4 << 20) + 1])
def test_bodies_of_every_size_and_their_ranges(rig, sandbox, scope, size):
    body = ((MEBIBYTE[:5000] + bytes(9000)) * 300)[:size]
    rig.internet.pages.publish(f"/{scope}", body, "application/octet-stream")
    url, recorder, player = f"https://api.test/{scope}", sandbox(**RECORD), sandbox(**REPLAY)
    assert recorder.curl(url) == player.curl(url) == body
    assert player.curl(url, "-r", f"{size // 3}-") == body[size // 3 :]
    assert player.curl(url, "-r", "-7") == body[-7:]
    assert player.curl(url, "-r", "0-0", "-H", 'If-Range: "old"') == body
    for box in (recorder, player):
        assert b"content-length: %d\r\n" % size in box.curl(url, "--head").lower()


def test_a_large_body_streams_through_the_store(rig, backend, sandbox, scope):
    url = "https://api.test/large?mebibytes=24"
    for box in (sandbox(**RECORD), sandbox(**REPLAY)):
        assert hashlib.sha256(box.curl(url)).digest() == hashlib.sha256(MEBIBYTE * 24).digest()
    assert held(backend, scope)[1] >> 20 == 24
    files = [path.read_bytes() for path in backend.objects.root.rglob("*") if path.is_file()]
    assert files and not any(MEBIBYTE[:64] in each or b"HTTP/1.1" in each for each in files)


def test_a_body_that_no_guest_reads_is_held_in_no_proxy(rig, backend, sandbox, scope):
    recorder, player = sandbox(**RECORD), sandbox(**REPLAY)
    assert recorder.curl("https://api.test/") == player.curl("https://api.test/")
    before = rig.netgw.resident_bytes()
    with ask(recorder, 443, "/large?mebibytes=64"):
        assert eventually(lambda: held(backend, scope)[0] == 2)
        with ask(player, 443, "/large?mebibytes=64") as replayed:
            assert len(replayed.makefile("rb").read(48 << 20)) == 48 << 20
            assert rig.netgw.resident_bytes() - before < 24 << 20


def test_concurrent_misses_fetch_once_and_one_who_does_not_read_holds_nobody_up(sandbox, origin):
    port, allowed, take = origin
    body = MEBIBYTE * 16
    with ask(sandbox(allowed, **BOTH), port):
        upstream, _ = take()
        boxes = [sandbox(allowed, **mode) for mode in (BOTH, BOTH, RECORD, REPLAY)]
        assert len({box.proxy_pid() for box in boxes}) > 1
        others = [ask(box, port) for box in boxes]
        upstream.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\nfirst" % (len(body) + 5))
        for each in others:
            receive(each, b"\r\n\r\nfirst")
        upstream.sendall(body)
        with ThreadPoolExecutor() as pool:
            got = pool.map(lambda each: each.makefile("rb").read(len(body)), others)
            assert all(each == body for each in got)


@pytest.mark.parametrize(
    "failure",
    [
        b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n",
        b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\nhalf",
        b"HTTP/1.1 503 Busy\r\nContent-Length: 4\r\n\r\nhalf",
        b"HTTP/1.1 429 Slow\r\nContent-Length: 4\r\n\r\nhalf",
        b"HTTP/1.1 206 Part\r\nContent-Range: bytes 0-3/9\r\nContent-Length: 4\r\n\r\nhalf",
        b"HTTP/1.1 304 Same\r\n\r\n",
        b"",
    ],
)
def test_a_failed_response_is_not_kept_and_the_next_request_fetches(
    backend, sandbox, scope, origin, failure
):
    port, allowed, take = origin
    box = sandbox(allowed, **BOTH)
    with ask(box, port) as first:
        upstream, _ = take()
        upstream.sendall(failure)
        upstream.close()
        with suppress(OSError):
            first.recv(1)
    second = ask(box, port)
    upstream, _ = take()
    upstream.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nwhole")
    assert answer(second) == answer(ask(box, port)) == (200, b"whole")
    assert held(backend, scope)[0] == 1


def test_a_bound_hosts_body_is_kept_only_if_the_host_stated_its_end(sandbox, origin, token):
    port, allowed, take = origin
    recorder, player = (sandbox(allowed, secret="TOKEN", **mode) for mode in (BOTH, REPLAY))
    # Redaction drops the length of this one.
    packed = gzip.compress(token.encode())
    whole = b"Connection: close\r\nContent-Encoding: gzip\r\nContent-Length: %d\r\n" % len(packed)
    for path, fields, body, status in (("/cut", b"", b"half", 403), ("/whole", whole, packed, 200)):
        asking = ask(recorder, port, path)
        upstream, _ = take()
        upstream.sendall(b"HTTP/1.1 200 OK\r\n%s\r\n%s" % (fields, body))
        upstream.close()
        assert answer(asking)[0] == 200
        assert answer(ask(player, port, path))[0] == status


def test_a_body_that_was_redacted_and_compressed_again_still_decodes(sandbox, origin, token):
    port, allowed, take = origin
    recorder, packer = sandbox(allowed, secret="TOKEN", **BOTH), zlib.compressobj(wbits=31)

    def chunk(text, flush):
        packed = packer.compress(text) + packer.flush(flush)
        return b"%x\r\n%s\r\n" % (len(packed), packed)

    with ask(recorder, port) as first:
        upstream, _ = take()
        head = b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nTransfer-Encoding: chunked\r\n\r\n"
        upstream.sendall(head + chunk(b"early\n", zlib.Z_SYNC_FLUSH))
        receive(first, b"\r\n\r\n")
        upstream.sendall(chunk(token.encode(), zlib.Z_FINISH) + b"0\r\n\r\n")
        receive(first, b"\r\n0\r\n\r\n")
    _, body = answer(ask(sandbox(allowed, secret="TOKEN", **REPLAY), port))
    assert gzip.decompress(body) == b"early\n" + recorder.placeholder.encode()


def test_those_who_share_a_download_that_breaks_see_it_break(sandbox, origin):
    port, allowed, take = origin
    first = ask(sandbox(allowed, **BOTH), port)
    upstream, _ = take()
    upstream.sendall(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n")
    second = ask(sandbox(allowed, **BOTH), port)
    receive(second, b"half\r\n")
    first.close()
    upstream.close()
    assert remainder(second) == b""


def test_the_host_sees_only_what_is_in_the_key(backend, sandbox, scope, origin):
    port, allowed, take = origin
    fields = ['If-None-Match: "a"', "user-agent: pip/24.0 {}", "Npm-Session: 1", "ACCEPT: a/b"]
    first = ask(sandbox(allowed, **RECORD), port, "/file?token=hunter2", *fields)
    upstream, sent = take()
    assert sent.decode().split("\r\n")[1:-2] == [
        f"Host: api.test:{port}",
        "Accept: a/b",
        "User-Agent: pip/caisson",
    ]
    upstream.sendall(b"HTTP/1.1 200 OK\r\nSet-Cookie: s=cookie\r\nContent-Length: 2\r\n\r\nok")
    assert b"cookie" not in receive(first, b"\r\n\r\nok")
    assert b"200 OK" in stored(backend, scope)
    assert b"cookie" not in stored(backend, scope) and b"hunter2" not in stored(backend, scope)

    player, same = sandbox(allowed, **REPLAY), ["Accept: a/b", "User-Agent: pip/25"]
    assert answer(ask(player, port, "/file?token=hunter2", *same)) == (200, b"ok")
    assert answer(ask(player, port, "/file?token=other", *same))[0] == 403
    for more in ("Accept: c/d", "Accept-Encoding: br", "Cookie: a=b", "X-Forwarded-Host: a"):
        assert answer(ask(player, port, "/file?token=hunter2", *same, more))[0] == 403


def test_a_secrets_response_goes_to_its_holders_with_their_own_placeholders(
    rig, backend, sandbox, scope, token
):
    urls = [
        f"https://api.test/echo?{query}" for query in ("", "drip=1", "coding=gzip", "in=header")
    ]

    def echoes(box):
        return [box.curl(url, "--compressed", "-i", *box.bearer) for url in urls]

    recorder = sandbox(secret="TOKEN", **RECORD)
    assert all(recorder.placeholder.encode() in each for each in echoes(recorder))
    assert b"Bearer" in (content := stored(backend, scope))
    assert token.encode() not in content and recorder.placeholder.encode() not in content

    holder = sandbox(secret="TOKEN", **REPLAY)
    rig.vault.RotateSecret(name="TOKEN", scope=scope, value="tok_rotated_value")
    assert all(holder.placeholder.encode() in each for each in echoes(holder))
    stranger = sandbox(**REPLAY)
    assert stranger.curl(urls[0], "--compressed", *recorder.bearer, *STATUS) == b"403"
    assert holder.curl(urls[0], "--compressed", *recorder.bearer, *STATUS) == b"403"
    rig.vault.DeleteSecret(name="TOKEN", scope=scope)
    assert eventually(
        lambda: holder.curl(urls[0], "--compressed", *holder.bearer, *STATUS) == b"403"
    )


def test_a_request_signed_for_aws_is_replayed_at_any_time(rig, sandbox, scope):
    value = "aws_access_key_id=AKIDEXAMPLE\naws_secret_access_key=a-secret-access-key"
    binding = {"hosts": ["api.test"], "kind": "aws"}
    rig.vault.SetSecret(name="AWS", scope=scope, value=value, binding=binding)

    def get(box, day, region="here"):
        signature = f"Credential={box.placeholder}/{day}/{region}/s3/aws4_request"
        signature += f", SignedHeaders=host;x-amz-date, Signature={day}"
        fields = f"Authorization: AWS4-HMAC-SHA256 {signature}", f"X-Amz-Date: {day}T000000Z"
        return box.curl(f"https://api.test/{scope}", "-H", fields[0], "-H", fields[1], *STATUS)

    assert get(sandbox(secret="AWS", **RECORD), 20260101) == b"200"
    player = sandbox(secret="AWS", **REPLAY)
    assert (get(player, 20270202), get(player, 20270202, "there")) == (b"200", b"403")
    (arrived,) = rig.internet.ledger.marked(scope)
    assert "AKIDEXAMPLE" in arrived.text and "20260101" not in arrived.text


def test_a_date_is_judged_by_the_recorded_index(rig, sandbox):
    def statuses(box):
        paths = (dated.wheel_path("dated-lib", version) for version in (dated.OLD, dated.NEW))
        return [box.curl(f"https://{dated.FILES}{path}", *STATUS) for path in paths]

    with dated.registries().serving(rig.internet):
        assert statuses(sandbox("pypi", **RECORD)) == [b"200", b"200"]
        assert statuses(sandbox(f"pypi@{dated.CUTOFF}", **RECORD)) == [b"200", b"403"]
    requests = len(rig.internet.ledger.requests)
    assert statuses(sandbox(f"pypi@{dated.CUTOFF}", **REPLAY)) == [b"200", b"403"]
    assert statuses(sandbox("pypi", **REPLAY)) == [b"200", b"200"]
    assert len(rig.internet.ledger.requests) == requests


def test_a_git_fetch_is_kept_only_if_it_ends_whole(backend, sandbox, scope, origin):
    port, allowed, take = origin
    box, wanted = sandbox(allowed, **BOTH), b"0012command=fetch\n0000"

    def fetch(body, *fields):
        length = f"Content-Length: {len(body)}"
        connection = ask(box, port, "/r/git-upload-pack", length, *fields, method="POST")
        connection.sendall(body)
        return connection

    for pack, status in ((b"0009\3oops", 502), (b"0009\1PACK0000", 200)):
        asking = fetch(gzip.compress(b"000fagent=git/1" + wanted), "Content-Encoding: gzip")
        upstream, head = take()
        assert receive(upstream, len(wanted)) == wanted and b"gzip" not in head
        upstream.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(pack), pack))
        assert answer(asking)[0] == status
    assert answer(fetch(wanted)) == (200, pack)
    assert answer(fetch(gzip.compress(bytes(9 << 20)), "Content-Encoding: gzip"))[0] == 413


def test_the_policy_applies_to_what_is_replayed(sandbox):
    url = "https://api.test/private"
    sandbox(**RECORD).curl(url)
    assert sandbox(**REPLAY).curl(url, *STATUS) == b"200"
    assert sandbox(rule("api.test", paths=["/public"]), **REPLAY).curl(url, *STATUS) == b"403"
    assert sandbox(deny=[f"{addresses.API}/32"], **REPLAY).curl(url, *STATUS) == b"403"


def test_writes_pass_unrecorded_with_both_options(rig, backend, sandbox, scope):
    box = sandbox(**BOTH)
    for _ in range(2):
        box.curl(f"https://api.test/{scope}", "-d", "the same")
    assert len(rig.internet.ledger.marked(scope)) == 2
    assert held(backend, scope) == (0, 0)


def test_a_switch_to_replay_ends_what_is_open_to_hosts(sandbox, scope):
    rules = "api.test", f"tcp://db.test:{addresses.DATABASE_PORT}"
    box = sandbox(*rules, **RECORD)
    tunnel = box.connect("db.test", addresses.DATABASE_PORT)
    assert tunnel.recv(100)
    events = ask(box, 443, f"/events?gate={scope}")
    receive(events, b"first\n\n\r\n")
    box.switch(*rules, **REPLAY)
    assert remainder(tunnel) == remainder(events) == b""
    with suppress(ConnectionResetError):
        assert remainder(box.connect("db.test", addresses.DATABASE_PORT)) == b""
    box.recorded(outcome=AUDIT_OUTCOME_DENIED, rule="replay", host="db.test")


def test_a_full_quota_fails_the_download_and_says_why(backend, sandbox, scope):
    box = sandbox(**BOTH)
    used = backend.call("GetUsage", scope=scope).usage.held.storage_mib
    backend.call("SetQuota", scope=scope, quota={"storage_mib": used})
    assert b"past its quota" in box.curl("https://api.test/")
    backend.call("SetQuota", scope=scope, quota={"storage_mib": used + 3})
    assert len(box.curl("https://api.test/large?mebibytes=64", check=False)) <= 4 << 20
    assert "past its quota" in box.recorded(rule="record", path="/large")[0].reason
    assert eventually(lambda: held(backend, scope) == (0, 0))


def test_a_slow_download_keeps_its_own_chunks_and_no_garbage(backend, sandbox, scope, origin):
    """Or a guest could fill the disk past its quota, with downloads that it breaks off."""
    port, allowed, take = origin
    box = sandbox(allowed, **BOTH)

    def chunks():
        backend.objects.collect_garbage(())
        return set(backend.objects.root.glob("chunks/*/*"))

    def begin(path):
        asking, body = ask(box, port, path), secrets.token_bytes(SEGMENT)
        upstream, _ = take()
        upstream.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (SEGMENT + 1, body))
        receive(asking, b"\r\n\r\n")
        assert asking.makefile("rb").read(SEGMENT) == body
        return asking, upstream, body

    before = chunks()
    slow, upstream, body = begin("/slow")
    (own,) = chunks() - before
    for end in begin("/broken")[:2]:
        end.close()
    assert eventually(lambda: chunks() - before == {own})
    upstream.sendall(b"!")
    with slow:
        assert slow.recv(1) == b"!"
    assert stored(backend, scope).endswith(body + b"!" + bytes(4095))


def test_a_damaged_response_is_refused(backend, sandbox, scope):
    before = set(backend.objects.root.glob("objects/*"))
    sandbox(**RECORD).curl("https://api.test/")
    (manifest,) = set(backend.objects.root.glob("objects/*")) - before
    manifest.write_bytes(manifest.read_bytes()[:-1])
    assert b"The recording is damaged" in sandbox(**REPLAY).curl("https://api.test/")


def test_real_clients_install_the_same_bytes_with_no_request(rig, sandbox, scope):
    """The host's own clients, in a guest's network. tests/system/security has them in VMs."""
    internet, trust = rig.internet, rig.netgw.GetTrust().trust
    binding = {"hosts": ["git.test"]}
    rig.vault.SetSecret(name="GIT", scope=scope, value=internet.git.token, binding=binding)

    def install(git_version, **mode):
        box = sandbox(*installs.ALLOW, secret="GIT", **mode)
        setup = f"""rm -f /etc/apt/apt.conf.d/*; export HOME=$(mktemp -d) UV_NO_CONFIG=1
            export GIT={box.placeholder} GIT_USER_AGENT=git/{git_version} PIP_CONFIG_FILE=/dev/null
            export npm_config_registry=https://registry.npmjs.org"""
        script = setup + "\n" + installs.script(installs.INSTALLS)
        done = run_as_guest(box.namespace, trust, script, ["uv"])
        assert done.returncode == 0, done.stderr
        return done.stdout, box

    recorded, _ = install("2.30", **RECORD)
    assert all(path in recorded for path in installs.FILES.values())
    requests = len(internet.ledger.requests)
    replayed, player = install("2.50", **REPLAY)
    assert replayed == recorded and len(internet.ledger.requests) == requests
    assert not player.records(rule="replay")
