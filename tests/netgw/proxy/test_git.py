"""Git rules, with real git on both sides of the gateway."""

import gzip
import json
from functools import partial

import pytest

from caisson_proto.api.v1 import audit_pb2
from tests.support.gateway import receive, remainder
from tests.support.guest_programs import run_in
from tests.support.policies import policy
from tests.support.size import only_full
from tests.support.testbed.forge import EMPTY_PACK, ZERO, forge, pkt
from tests.support.testbed.ledger import eventually

COMMIT = "git commit -q --allow-empty -m Change"


@pytest.fixture
def server(rig):
    with forge().serving(rig.internet) as serving:
        yield serving


@pytest.fixture
def clone(guest, server, tmp_path):
    """A guest that may push `agent/*` to a new repository, and a shell in its clone."""

    def make(*init_options, host="github.com", options=""):
        name = server.new_repository(*init_options)
        box = guest(f"git:{host}/{name}?push=agent/*")
        run_in(box, tmp_path, f"git clone -q {options} https://{host}/{name}.git work")
        return box, name, lambda script, **how: run_in(box, tmp_path, f"cd work\n{script}", **how)

    return make


@pytest.mark.parametrize(
    ("host", "hashing", "options"),
    [
        ("github.com", "sha1", ""),
        ("git.test", "sha256", "-c http.version=HTTP/1.1"),
        ("git.test", "sha1", "--depth=1 -c protocol.version=0"),
    ],
)
def test_only_the_named_branches_move(clone, server, host, hashing, options):
    box, name, sh = clone(f"--object-format={hashing}", host=host, options=options)
    main = server.refs(name)["refs/heads/main"]
    first, second = (
        sh(f"{COMMIT}; git push -q origin HEAD:agent/a/b; git rev-parse HEAD").strip()
        for _ in range(2)
    )
    said = sh("git push origin HEAD:main", check=False)
    assert "[remote rejected] HEAD -> main (Caisson gateway: No rule in the sandbox's" in said
    assert "allows no deletion" in sh("git push origin :agent/a/b", check=False)
    said = sh("git tag v1; git push origin HEAD:agent/other v1", check=False)
    assert "allows pushing 'refs/tags/v1'" in said and "another ref of this push" in said
    assert server.refs(name) == {"refs/heads/main": main, "refs/heads/agent/a/b": second}
    for old, new in (("0" * len(main), first), (first, second)):
        (record,) = box.recorded(reason=f"Push {old}..{new} to refs/heads/agent/a/b")
        assert record.outcome == audit_pb2.AUDIT_OUTCOME_ALLOWED
    refused = box.recorded(outcome=audit_pb2.AUDIT_OUTCOME_DENIED)
    assert refused[0].reason.startswith(f"Push {main}..{second} to refs/heads/main: No rule")


@pytest.mark.parametrize("version", ["HTTP/1.1", "HTTP/2"])
def test_a_large_push_follows_its_probe(clone, server, rig, version):
    _, name, sh = clone(options=f"-c http.postBuffer=65536 -c http.version={version}")
    sh(f"head -c 700000 /dev/urandom > large; git add large; {COMMIT}")
    assert "allows pushing 'refs/heads/main'" in sh("git push origin HEAD:main", check=False)
    sh("git push origin HEAD:agent/large")
    assert server.git(f"{name}.git", "cat-file", "-s", "agent/large:large") == "700000"
    bodies = [r.body[:8] for r in rig.internet.ledger.marked(f"POST /{name}.git/git-receive-pack")]
    assert bodies[:2] == [b"0000"] * 2 and len(bodies) == 3


@only_full
def test_thousands_of_refs_are_each_judged_and_recorded(clone, server):
    box, name, sh = clone()
    sh("for n in $(seq 1200); do echo create refs/x/$n HEAD; done | git update-ref --stdin")
    sh("git push -q origin 'refs/x/*:refs/heads/agent/*' HEAD:refs/heads/zzz", check=False)
    assert len(server.refs(name)) == 1
    sh("git push -q origin 'refs/x/*:refs/heads/agent/*'")
    assert len(server.refs(name)) == 1201
    allowed = partial(box.records, outcome=audit_pb2.AUDIT_OUTCOME_ALLOWED)
    assert eventually(lambda: sum(r.reason.startswith("Push") for r in allowed()) == 1200)


def test_a_signed_push_is_read_from_its_certificate(clone, server):
    _, name, sh = clone()
    server.git(f"{name}.git", "config", "receive.certNonceSeed", "seed")
    sh("ssh-keygen -qt ed25519 -N '' -f ~/key")
    push = "git -c gpg.format=ssh -c user.signingKey=$HOME/key push --signed origin"
    assert "allows pushing 'refs/heads/main'" in sh(f"{COMMIT}; {push} HEAD:main", check=False)
    sh(f"{push} HEAD:agent/signed")
    assert "refs/heads/agent/signed" in server.refs(name)


def test_push_options_are_refused(clone, server):
    _, name, sh = clone()
    server.git(f"{name}.git", "config", "receive.advertisePushOptions", "true")
    assert "no push options" in sh("git push -o merge origin HEAD:agent/x", check=False)
    sh("git push origin HEAD:agent/x")


def test_git_prints_why_a_repository_is_closed(guest, server, tmp_path):
    name, other = server.new_repository(), server.new_repository()
    box = guest("github", "*", f"git:github.com/{name.upper()}")
    said = run_in(box, tmp_path, f"git clone https://github.com/{other}", check=False)
    assert (
        f"remote: Caisson gateway: No rule in the sandbox's policy allows reading '{other}'" in said
    )
    run_in(box, tmp_path, f"git clone https://github.com/{name} work")
    said = run_in(box, tmp_path, "git -C work push origin HEAD:agent/x", check=False)
    assert f"allows writing to '{name}'" in said


def test_a_ceiling_and_its_deny_rule_hold_under_any_policy(guest, server, rig, tmp_path):
    name = server.new_repository()
    box = guest("git.test")
    sh = partial(run_in, box, tmp_path)
    sh(f"git clone https://git.test/{name} work; cd work; {COMMIT}")
    box.set_policy("*")
    limit = policy("*", "git:git.test/*/*?push=*", deny=["git:git.test/*/*?push=main"])
    rig.vault.SetScope(scope=box.scope, ceiling=limit)
    assert eventually(lambda: b"Caisson gateway" in box.curl("https://git.test/api", check=False))
    assert f"in the ceiling of scope {box.scope}" in sh("git -C work push", check=False)
    sh("git -C work push origin HEAD:topic")


def _push_of(server, name, ref):
    main = server.refs(name)["refs/heads/main"]
    return pkt(f"{ZERO} {main} {ref}\0report-status") + b"0000" + EMPTY_PACK


def _head(name, body, *fields):
    lines = [f"POST /{name}.git/git-receive-pack HTTP/1.1", "Host: git.test", *fields]
    lines += ["Content-Type: application/x-git-receive-pack-request", "Connection: close"]
    return "\r\n".join([*lines, f"Content-Length: {len(body)}", "", ""]).encode()


@pytest.mark.parametrize(("branch", "answer"), [("agent/x", b"ok refs"), ("x", b"ng refs")])
def test_a_compressed_push_that_waits_to_be_asked(guest, server, branch, answer):
    name = server.new_repository()
    plain = _push_of(server, name, f"refs/heads/{branch}")
    body = gzip.compress(plain[:50]) + gzip.compress(plain[50:])
    with guest(f"git:git.test/{name}?push=agent/*").tls("git.test") as connection:
        connection.sendall(_head(name, body, "Content-Encoding: gzip", "Expect: 100-continue"))
        assert receive(connection, b"\r\n\r\n").startswith(b"HTTP/1.1 100")
        connection.sendall(body)
        assert answer in remainder(connection)
    assert (f"refs/heads/{branch}" in server.refs(name)) == (branch == "agent/x")


@pytest.mark.parametrize(
    ("before", "sent", "after", "moves"),
    [
        ("git.test", 1, "git:git.test/acme/*?push=agent/*", False),
        ("git:git.test/acme/*?push=*", -1, "git:git.test/acme/*?push=agent/*", False),
        ("git:git.test/acme/*?push=*", -1, "git:git.test/acme/*?push=x", True),
    ],
)
def test_a_new_policy_holds_for_a_push_under_way(guest, server, before, sent, after, moves):
    name, box = server.new_repository(), guest(before)
    body = _push_of(server, name, "refs/heads/x")
    with box.tls("git.test") as connection:
        connection.sendall(_head(name, body) + body[:sent])
        box.recorded(method="POST")
        box.set_policy(after)
        if moves:
            connection.sendall(body[sent:])
        assert (b"ok refs/heads/x" in remainder(connection)) == moves
    assert ("refs/heads/x" in server.refs(name)) == moves


@pytest.mark.parametrize(
    ("batch", "reads"),
    [
        ('{"operation": "download", "objects": []}', True),
        ('{"operation": "upload"}', False),
        ('{"operation": "download", "Operation": "upload"}', False),
        ('{"operation": "upload", "operation": "download"}', False),
        ('[["operation", "download"]]', False),
    ],
)
def test_lfs_uploads_need_a_rule_that_pushes(guest, server, batch, reads):
    url = "https://git.test/acme/app.git/info/lfs/objects/batch"
    assert (guest("git:git.test/acme/app").curl(url, "-d", batch) == b"{}") == reads
    assert json.loads(guest("git:git.test/acme/app?push=x").curl(url, "-d", batch)) == {}
