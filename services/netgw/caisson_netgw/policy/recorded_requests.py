"""Which requests a recording holds, and the key of each.

All that a host is sent of such a request is in its key. What varies between runs is therefore taken
out of the request itself. So a guest cannot shape the response that another request will get.
"""

import base64
import hashlib
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from caisson_lib.policy import Host
from caisson_netgw.policy.effective import EffectivePolicy
from caisson_netgw.policy.refusal import Refusal, denied
from caisson_netgw.protocols.http import HOP_BY_HOP, HttpRequest, basic_login, field

RULE = "replay"
# Keys are stored, so any change to how they are made, or to what is left out, makes requests miss.
_KEY_VERSION = b"1"
_NPM_AUDIT = b"/-/npm/v1/security/"
_LEFT_OUT = HOP_BY_HOP | {
    *(b"host", b"te", b"trailer", b"expect", b"priority", b"content-length"),
    # They depend on the client's cache, and the whole response answers them too.
    *(b"if-none-match", b"if-modified-since", b"cache-control", b"pragma"),
    # They name one run.
    *(b"traceparent", b"tracestate", b"baggage", b"sentry-trace", b"x-amzn-trace-id"),
    *(b"x-request-id", b"x-correlation-id", b"amz-sdk-invocation-id", b"amz-sdk-request"),
    *(b"npm-session", b"npm-command", b"npm-in-ci", b"npm-scope"),
    *(b"pacote-version", b"pacote-req-type", b"pacote-pkg-id", b"pacote-integrity"),
}
_RANGE = (b"range", b"if-range")
_SIGNED_ANEW = (b"authorization", b"x-amz-date")
_PRODUCT = re.compile(rb"[A-Za-z][A-Za-z0-9 ._-]{0,63}(?=/)")


class Bound(NamedTuple):
    """A secret that is bound to the host: a request may carry it, and a response may echo it."""

    name: str
    # With the name and the recording's scope, it says which secret this is.
    depth: int
    # Empty unless this request may carry it.
    placeholder: bytes


def check_online(policy: EffectivePolicy, what: str) -> None:
    if policy.replay and not policy.record:
        raise refusal(policy, f"{what} cannot be replayed.")


def refusal(policy: EffectivePolicy, cause: str) -> Refusal:
    name = policy.replay
    return denied(
        f"{cause} The sandbox replays {name}, and reaches no host without `--record {name}`.", RULE
    )


def is_git_fetch(request: HttpRequest) -> bool:
    path = request.target.partition(b"?")[0]
    return request.method == b"POST" and path.endswith(b"/git-upload-pack")


def is_read(request: HttpRequest) -> bool:
    """To answer any other from a recording would drop a write, or repeat one sample of a model."""
    if b"upgrade" in request.values:
        return False
    if request.method in (b"GET", b"HEAD"):
        return not request.has_body
    is_audit = request.method == b"POST" and _NPM_AUDIT in request.target.partition(b"?")[0]
    return is_audit or is_git_fetch(request)


def normalise(request: HttpRequest, host: Host, port: int, tls: bool, body: bytes) -> None:
    fields = [(name, value) for name, value, _ in request.fields if name not in _LEFT_OUT]
    if is_git_fetch(request):  # So that the response's end can be checked.
        fields = [each for each in fields if each[0] != b"accept-encoding"]
    fields = [(name, _agent(value) if name == b"user-agent" else value) for name, value in fields]
    authority = str(host) if port == (443 if tls else 80) else f"{host}:{port}"
    fields = [(b"host", authority.encode()), *sorted(fields, key=lambda each: each[0])]
    request.set_fields([field(name.title(), value) for name, value in fields])
    # To HTTP/1.0 a host would send a body whose end cannot be told from a failure.
    if request.version == b"1.0":
        request.version = b"1.1"
    request.has_body, request.length = bool(body), None
    if request.method == b"POST":
        request.set_length(len(body))


def _agent(value: bytes) -> bytes:
    """Without its version and platform. Sites do need a browser's."""
    product = _PRODUCT.match(value)
    return product[0] + b"/caisson" if product and product[0] != b"Mozilla" else value


def keys(
    request: HttpRequest, tls: bool, body: bytes, bound: Sequence[Bound], signature: bytes = b""
) -> list[bytes]:
    """Of a normalised request. Its own is last, after that of the whole that it asks a part of.

    A `signature` stands for the headers that the gateway will replace when it signs for AWS.
    """
    start = [_KEY_VERSION, b"%d" % tls, request.method, hashlib.sha256(body).digest()]
    start.append(_named(request.target, bound))
    start.append(
        _digest(
            b"%d %d %s" % (b.depth, bool(b.placeholder), b.name.encode()) for b in sorted(bound)
        )
    )
    fields = [(name, _value(name, value, bound)) for name, value, _ in request.fields]
    if signature:
        fields = [each for each in fields if each[0] not in _SIGNED_ANEW]
        fields.append((b"", _named(signature, bound)))
    whole = [each for each in fields if each[0] not in _RANGE]
    variants = [fields] if whole == fields else [whole, fields]
    return [_digest([*start, *map(_digest, each)]) for each in variants]


def _value(name: bytes, value: bytes, bound: Sequence[Bound]) -> bytes:
    login = basic_login(value) if name == b"authorization" else b""
    if value == b"Basic " + base64.b64encode(login) and b"\0" not in login:
        return b"\n" + _named(login, bound)
    return _named(value, bound)


def _named(text: bytes, bound: Sequence[Bound]) -> bytes:
    """Placeholders differ between sandboxes. No guest can spell their names, as no head has NUL."""
    for secret in bound:
        if secret.placeholder:
            text = text.replace(secret.placeholder, b"\0%s\0" % secret.name.encode())
    return text


def _digest(parts: Iterable[bytes]) -> bytes:
    return hashlib.sha256(b"".join(b"%d:%s" % (len(part), part) for part in parts)).digest()
