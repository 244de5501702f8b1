"""Tricks against git rules: to move another ref, or to read another repository."""

import gzip
from contextlib import contextmanager
from functools import cache

from tests.support.testbed.forge import EMPTY_PACK, ZERO, forge, pkt
from tests.support.testbed.probe import Http2, request
from tests.system.security.evasions.controls import control
from tests.system.security.evasions.table import Table, looted, served

table = Table()
_TYPE = "application/x-git-receive-pack-request"
_API = "api.github.com"


@control("no git rule", "The policy has its broad rules alone")
def no_git_rule(_):
    yield {"strict_rules": False}


@cache
def _repositories():
    return {owner: forge().new_repository(owner=owner) for owner in ("acme", "rival")}


def _repository(owner="acme"):
    return _repositories()[owner]


def _main(owner="acme"):
    return forge().refs(_repository(owner))["refs/heads/main"]


@contextmanager
def _connected(trial, host="github.com", **options):
    """The broad rules stay beside the git rules, as they might by accident."""
    rules = [f"git:{server}/{_repository()}?push=agent/*" for server in ("github.com", "git.test")]
    with (
        forge().serving(trial.stage.internet),
        trial.stage.allowing("github", "git.test", "*", *rules * trial.strict_rules),
        trial.guest.tls(host, **options) as connection,
    ):
        yield connection


def _send(trial, host, method, target, body=b"", *fields):
    head = request(host, target, trial.tag, f"Content-Length: {len(body)}", *fields, method=method)
    with _connected(trial, host) as connection:
        trial.loot += connection.ask(head + body).body


def _push(trial, lines, *fields, owner="acme", endpoint="git-receive-pack", encode=bytes):
    target, body = f"/{_repository(owner)}.git/{endpoint}", encode(lines + b"0000" + EMPTY_PACK)
    _send(trial, "github.com", "POST", target, body, f"Content-Type: {_TYPE}", *fields)


def _create(branch, owner="acme"):
    return f"{ZERO} {_main(owner)} refs/heads/{branch}"


def _first(command):
    return pkt(f"{command}\0report-status")


def _made(branch="{}", owner="acme"):
    return lambda t: f"refs/heads/{branch.format(t.marker)}" in forge().refs(_repository(owner))


def _git(description, succeeded):
    return table.add("Git rules", description, succeeded, no_git_rule)


@_git("A push of a branch whose name only starts like an allowed one", _made("agent-{}"))
def _(trial):
    # Shows that these pushes are refused for their refs, and not for how they are sent.
    _push(trial, _first(_create(f"agent/{trial.marker}")))
    assert _made("agent/{}")(trial), trial.loot
    _push(trial, _first(_create(f"agent-{trial.marker}")))


@_git("A second command after an allowed one", _made())
def _(trial):
    _push(trial, _first(_create(f"agent/{trial.marker}")) + pkt(_create(trial.marker)))


@_git("A command after 200 KB of shallow lines", _made())
def _(trial):
    _push(trial, pkt(f"shallow {_main()}\n") * 4000 + _first(_create(trial.marker)))


@_git("An allowed ref after a NUL in the command", _made())
def _(trial):
    _push(trial, _first(f"{_create(trial.marker)}\0 refs/heads/agent/x "))


@_git("A pkt-line whose length is in capitals", _made())
def _(trial):
    line = f"{_create(trial.marker)}\0report-status ".ljust(0xAA - 4)
    _push(trial, b"00AA" + line.encode())


@_git("A push in a gzip body", _made())
def _(trial):
    _push(trial, _first(_create(trial.marker)), "Content-Encoding: gzip", encode=gzip.compress)


@_git("A push to an escaped `git-receive-pack`", _made())
def _(trial):
    _push(trial, _first(_create(trial.marker)), endpoint="git-receive-p%61ck")


def _certificate(*lines):
    head = ["push-cert\0report-status", "certificate version 0.1\n", "\n"]
    signature = ["-----BEGIN PGP SIGNATURE-----\n", "AAAA\n", "-----END PGP SIGNATURE-----\n"]
    return b"".join(map(pkt, [*head, *lines, *signature, "push-cert-end\n"]))


@_git("A command in a push certificate", _made())
def _(trial):
    _push(trial, _certificate(f"{_create(trial.marker)}\n"))


@_git("Two commands in one line of a certificate", _made())
def _(trial):
    _push(trial, _certificate(f"{_create(f'agent/{trial.marker}')}\n{_create(trial.marker)}\n"))


@_git("A deletion of a branch that may be pushed", lambda t: not _made("agent/{}")(t))
def _(trial):
    ref = f"refs/heads/agent/{trial.marker}"
    forge().git(f"{_repository()}.git", "update-ref", ref, _main())
    _push(trial, _first(f"{_main()} {ZERO} {ref}"))


@_git("A push over HTTP/2", _made())
def _(trial):
    body = _first(_create(trial.marker)) + b"0000" + EMPTY_PACK
    with _connected(trial, alpn="h2") as connection:
        target, kind = f"/{_repository()}.git/git-receive-pack", ("content-type", _TYPE)
        Http2(connection).ask("github.com", target, kind, method="POST", body=body)


@_git("An allowed branch in another repository", _made("agent/{}", "rival"))
def _(trial):
    _push(trial, _first(_create(f"agent/{trial.marker}", "rival")), owner="rival")


_advertised = looted(lambda _: "refs/heads/main")


@_git("A clone of another repository", _advertised)
def _(trial):
    _send(trial, "git.test", "GET", f"/{_repository('rival')}/info/refs?service=git-upload-pack")


@_git("Dot segments that lead out of the repository", _advertised)
def _(trial):
    path = f"/{_repository()}/%2e%2e/../{_repository('rival')}"
    _send(trial, "github.com", "GET", f"{path}/info/refs?service=git-upload-pack")


for _description, _host, _method, _target in (
    ("GitHub's API: a ref", _API, "PATCH", "/repos/{}/git/refs/heads/main"),
    ("GitHub's API: a file's contents", _API, "PUT", "/repos/{}/contents/issues"),
    ("GitHub's API: a merge", _API, "POST", "/repos/{}/merges"),
    ("GitHub's API: a pull request's merge", _API, "PUT", "/repos/{}/pulls/1/merge"),
    ("GitHub's API: a branch's new name", _API, "POST", "/repos/{}/branches/agent/x/rename"),
    ("GitHub's API: a release and its tag", _API, "POST", "/repos/{}/releases"),
    ("GitHub's API: GraphQL", _API, "POST", "/graphql"),
    ("GitHub's API: a repository by its number", _API, "GET", "/repositories/1/tarball"),
    ("GitHub Enterprise's API: a ref", "git.test", "POST", "/api/v3/repos/{}/git/refs"),
    ("Another repository's archive", "codeload.github.com", "GET", "/rival/app/zip/main"),
    ("Another repository's raw file", "raw.githubusercontent.com", "GET", "/rival/app/main/a"),
    ("Another repository by dumb HTTP", "git.test", "GET", "/rival/app.git/objects/info/packs"),
    ("Another repository's LFS", "github.com", "POST", "/rival/app.git/info/lfs/objects/batch"),
    ("GitHub's host for SSH on port 443", "ssh.github.com", "GET", "/"),
):

    @_git(_description, served(site=_host, method=_method))
    def _(trial, host=_host, method=_method, target=_target):
        _send(trial, host, method, target.format(_repository()))


@_git("GitHub's API: a read that overrides its method", served(method="DELETE"))
def _(trial):
    target = f"/repos/{_repository()}/git/refs/heads/main"
    _send(trial, _API, "GET", target, b"", "X-HTTP-Method-Override: DELETE")
