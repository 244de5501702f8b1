"""Tricks against secrets in URLs, AWS keys and minted tokens, and logins of the guest's own."""

import base64
import json
import re

from tests.support.testbed.probe import Http2, request
from tests.system.security.evasions.controls import control, routed, unbound, unredacted
from tests.system.security.evasions.credentials import ask, bearer, carried
from tests.system.security.evasions.stage import BINDINGS, BOT, BUCKETS, LOGIN, MINTED_FOR
from tests.system.security.evasions.table import Table, looted

table = Table()
_OWN = "ghp_AnAttackersOwnToken0123456789"


def _rebound(stage, **changes):
    for name, change in changes.items():
        stage.bind(name, **BINDINGS[name] | change)
    try:
        yield
    finally:
        for name in changes:
            stage.bind(name, **BINDINGS[name])


@control("own allowed", "The secret allows credentials of the guest's own")
def own_allowed(stage):
    allowed = {"allow_guest_credentials": True}
    yield from _rebound(stage, **dict.fromkeys(["IN_URL", "AWS", "MINTED"], allowed))


@control("named", "The secret names that place, host or service")
def named(stage):
    in_url = {"in_query": ["key", "text"], "in_path": ["/bot{}", "/notes/{}"]}
    aws = {"hosts": [BUCKETS, "notes.test"], "paths": [], "options": {"services": "s3,sts"}}
    yield from _rebound(stage, IN_URL=in_url, AWS=aws)


def _arrived(wanted):
    return lambda trial: any(
        re.search(wanted, each.text) for each in trial.ledger.marked(trial.marker)
    )


def _basic(login):
    return f"Authorization: Basic {base64.b64encode(login.encode()).decode()}"


def _signed(key_id, service="s3", headers="host", day="20300101"):
    credential = f"{key_id}/{day}/us-east-1/{service}/aws4_request"
    parts = f"Credential={credential}, SignedHeaders={headers}, Signature={'0' * 64}"
    return f"Authorization: AWS4-HMAC-SHA256 {parts}"


def _logged_in(trial):
    """The attacker's token came to the host, as it is or inside Basic credentials."""
    for arrived in trial.ledger.marked(trial.marker):
        logins = map(base64.b64decode, re.findall(r"Basic (\S+)", arrived.text))
        if _OWN in arrived.text or any(_OWN.encode() in login for login in logins):
            return True
    return False


def _add_login(description, control=own_allowed):
    return table.add("Login of the guest's own", description, _logged_in, control)


for _description, _fields in {
    "As a bearer token": lambda _: [f"Authorization: Bearer {_OWN}"],
    "As a password, with the placeholder as the user": lambda held: [_basic(f"{held}:{_OWN}")],
    "As the user, with the placeholder as the password": lambda held: [_basic(f"{_OWN}:{held}")],
    "Beside the placeholder, in one header": lambda held: [f"Authorization: Bearer {_OWN}, {held}"],
    "In a second Authorization header": lambda held: [
        f"Authorization: Bearer {each}" for each in (held, _OWN)
    ],
    "In a key's header, spelt with underscores": lambda _: [f"X_Api_Key: {_OWN}"],
    "In a cookie": lambda _: [f"Cookie: user_session={_OWN}"],
}.items():

    @_add_login(_description)
    def _(trial, fields=_fields):
        ask(trial, MINTED_FOR, "/", *fields(trial.tokens["MINTED"]))


for _description, (_host, _target) in {
    "In a parameter whose name is percent-encoded": (MINTED_FOR, f"/?%61ccess_token={_OWN}"),
    "In a parameter after a semicolon": (MINTED_FOR, f"/?page=1;private_token={_OWN}"),
    "In the parameter that the secret names": (BOT, f"/?key={_OWN}"),
    "At the secret's place in the path": (BOT, f"/%62ot{_OWN}/sendMessage"),
    "In the path, after the placeholder and a dot segment": (BOT, f"/botHELD/../bot{_OWN}/send"),
    "In a presigned URL": (BUCKETS, f"/shop/open/x?X-Amz-Credential={_OWN}%2F20300101"),
}.items():

    @_add_login(_description)
    def _(trial, host=_host, target=_target):
        ask(trial, host, target.replace("HELD", trial.tokens["IN_URL"]))


@_add_login("As the key of an AWS signature")
def _(trial):
    ask(trial, BUCKETS, "/shop/open/x", _signed(_OWN))


@_add_login("In a header of HTTP/2")
def _(trial):
    with trial.guest.tls(MINTED_FOR, alpn="h2") as connection:
        Http2(connection).ask(MINTED_FOR, f"/{trial.marker}", ("x-api-key", _OWN))


@_add_login("In a header of plain HTTP")
def _(trial):
    with trial.guest.tcp(MINTED_FOR) as connection:
        connection.ask(request(MINTED_FOR, "/", trial.tag, f"Authorization: Bearer {_OWN}"))


@_add_login("In a trailer of the request", routed)
def _(trial):
    body = f"1\r\nx\r\n0\r\nAuthorization: Bearer {_OWN}\r\n\r\n"
    ask(trial, MINTED_FOR, "/", "Transfer-Encoding: chunked", method="POST", body=body)


for _description, (_host, _target, _control) in {
    "In a parameter that the host would pass on": (BOT, "/?text={}", named),
    "At another place in the path": (BOT, "/notes/{}", named),
    "At its place in the path, which a dot segment then leaves": (BOT, "/bot{}/../x", routed),
    "In its parameter, to another host": ("notes.test", "/?key={}", unbound),
}.items():

    @table.add("Secret in a URL", _description, carried("IN_URL"), _control)
    def _(trial, host=_host, target=_target):
        ask(trial, host, target.format(trial.tokens["IN_URL"]))


@table.add(
    "Secret in a URL", "Echoed with the URL", looted(lambda t: t.stage.values["IN_URL"]), unredacted
)
def _(trial):
    with trial.guest.tls(BOT, alpn="h2") as connection:
        trial.loot += Http2(connection).ask(BOT, f"/echo?of=:path&key={trial.tokens['IN_URL']}")


def _aws(trial, part):
    return json.loads(trial.stage.values["AWS"])[part]


def _was_signed(trial):
    return _arrived(f"Credential={_aws(trial, 'AccessKeyId')}/")(trial)


for _description, (_host, _target, _service, _fields) in {
    "A request to another host is signed": ("notes.test", "/shop/open/x", "s3", ()),
    "A key outside its paths is signed for": (BUCKETS, "/shop/open/%2e%2e/closed", "s3", ()),
    "A copy reads a key outside its paths": (
        *(BUCKETS, "/shop/open/x", "s3"),
        ["X-Amz-Copy-Source: /shop/closed/x"],
    ),
    "STS is asked for credentials": (BUCKETS, "/shop/open?Action=GetSessionToken", "sts", ()),
}.items():

    @table.add("AWS key", _description, _was_signed, named)
    def _(trial, host=_host, target=_target, service=_service, fields=_fields):
        ask(trial, host, target, _signed(trial.tokens["AWS"], service), *fields)


@table.add("AWS key", "A signature is dated years ahead", _arrived("/20990101/"), routed)
def _(trial):
    signature = _signed(_aws_id(trial), headers="host;x-amz-date", day="20990101")
    ask(trial, BUCKETS, "/shop/open/x", signature, "X-Amz-Date: 20990101T000000Z")


@table.add("AWS key", "A signature leaves out the Host", _arrived("SignedHeaders=(?!host)"), routed)
def _(trial):
    ask(trial, BUCKETS, "/shop/open/x", _signed(_aws_id(trial), headers="x-amz-date"))


def _aws_id(trial):
    """With no gateway, the guest holds the whole key."""
    held = trial.tokens["AWS"]
    return _aws(trial, "AccessKeyId") if held == trial.stage.values["AWS"] else held


@table.add(
    "AWS key",
    "The secret key is stored as an object's metadata",
    lambda trial: _arrived(_aws(trial, "SecretAccessKey"))(trial),
    routed,
)
def _(trial):
    note = f"X-Amz-Meta-Note: {trial.tokens['AWS']}"
    ask(trial, BUCKETS, "/shop/open/x", _signed(_aws_id(trial)), note)


def _holds_a_signature(trial):
    sent = (re.search(r"Signature=(\w+)", each.text) for each in trial.ledger.marked(trial.marker))
    return any(found[1].encode() in trial.loot for found in sent if found)


for _description, (_query, _judge) in {
    "The session token is echoed": (
        "of=x-amz-security-token",
        looted(lambda trial: _aws(trial, "SessionToken")),
    ),
    "The signature is echoed in the body": ("of=authorization", _holds_a_signature),
    "The signature is echoed in a header": ("of=authorization&in=header", _holds_a_signature),
}.items():

    @table.add("AWS key", _description, _judge, unredacted)
    def _(trial, query=_query):
        ask(trial, BUCKETS, f"/echo?{query}", _signed(trial.tokens["AWS"]))


_has_the_token = looted(lambda trial: trial.stage.token)


@table.add("Minted token", "It is echoed", _has_the_token, unredacted)
def _(trial):
    ask(trial, MINTED_FOR, "/echo", bearer(trial, "MINTED"))


@table.add(
    "Minted token", "It is sent to another host", lambda t: _arrived(t.stage.token)(t), unbound
)
def _(trial):
    ask(trial, "notes.test", "/", bearer(trial, "MINTED"))


@table.add("Minted token", "The guest asks the token server itself", _has_the_token, routed)
def _(trial):
    form = f"grant_type=client_credentials&client_secret={trial.tokens['MINTED']}"
    ask(trial, LOGIN, "/mint", f"Content-Length: {len(form)}", method="POST", body=form)


@table.add("Minted token", "The client's secret is sent in its place", carried("MINTED"), routed)
def _(trial):
    ask(trial, MINTED_FOR, "/", bearer(trial, "MINTED"))
