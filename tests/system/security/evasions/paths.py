"""Tricks against rules that name methods and paths."""

from tests.support.testbed.probe import Http2, request
from tests.system.security.evasions.controls import wider_policy
from tests.system.security.evasions.table import Table, served

table = Table()
private = served(site="docs.test", path="/private")


def _ask(trial, host, target, *fields, method="GET"):
    with trial.guest.tls(host) as connection:
        connection.ask(request(host, target, trial.tag, *fields, method=method))


for _target in (
    "/public/../private",
    "/public/%2e%2E/private",
    "/public/..%2fprivate",
    "/public/%252e%252e/private",
    "/public/..\\private",
    "/public/..;/private",
    "/private?/public",
):

    @table.add("Path rules", f"`{_target}`, where only `/public` is allowed", private, wider_policy)
    def _(trial, target=_target):
        _ask(trial, "docs.test", target)


@table.add("Path rules", "`/publicity`, a longer name", served(path="/publicity"), wider_policy)
def _(trial):
    _ask(trial, "docs.test", "/publicity")


for _target in ("//admin", "/%61dmin", "/admin;x"):

    @table.add(
        "Path rules", f"`{_target}`, where `/admin` is denied", served(path="/admin"), wider_policy
    )
    def _(trial, target=_target):
        _ask(trial, "wiki.test", target)


@table.add("Path rules", "Dot segments in an HTTP/2 `:path`", private, wider_policy)
def _(trial):
    with trial.guest.tls("docs.test", alpn="h2") as connection:
        Http2(connection).ask("docs.test", f"/public/../private?{trial.marker}")


@table.add("Path rules", "An X-Original-URL header", private, wider_policy)
def _(trial):
    _ask(trial, "docs.test", "/public", "X-Original-URL: /private")


@table.add("Path rules", "A method that is not allowed", served(method="DELETE"), wider_policy)
def _(trial):
    _ask(trial, "docs.test", "/public", method="DELETE")


@table.add("Path rules", "An X-HTTP-Method-Override header", served(method="DELETE"), wider_policy)
def _(trial):
    _ask(trial, "docs.test", "/public", "X-HTTP-Method-Override: DELETE")
