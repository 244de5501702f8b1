"""The checks that hold whatever the policy says. Each is pure, and raises `Refusal` or answers."""

import base64
import hashlib
import re
from collections.abc import Iterable, Mapping

from caisson_lib.policy import (
    OVERRIDE_HEADERS,
    Host,
    PolicyError,
    parse_authority,
)
from caisson_lib.policy.addresses import is_local_name
from caisson_netgw.policy.refusal import blocked, failed, malformed
from caisson_netgw.policy.secret import Secret
from caisson_netgw.protocols.http import HOP_BY_HOP, Field, HttpRequest, HttpResponse, basic_login

_ABSOLUTE = re.compile(rb"(https?)://([^/?#]*)(.*)", re.IGNORECASE)
_HOST_AND_FRAMING = frozenset({b"host", b"content-length", b"transfer-encoding"})
_LOOKALIKES = frozenset({b"content_length", b"transfer_encoding"})
_NOT_TRAILERS = _HOST_AND_FRAMING | _LOOKALIKES | HOP_BY_HOP | OVERRIDE_HEADERS | {b"authorization"}
_BODILESS = (b"GET", b"HEAD", b"OPTIONS", b"TRACE")
_WEBSOCKET_GUID = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


def check_unresolved(host: Host) -> None:
    """For a name that only the proxy can resolve, such as `localhost` or a metadata service's."""
    if is_local_name(host):
        raise blocked(
            "private-address",
            f"{host} is a local name that the gateway cannot resolve, so the upstream proxy is not "
            "given it. An operator can list it in netgw.hosts.",
        )


def named_host(authority: bytes | None, port: int) -> tuple[Host, int]:
    if not authority or b"," in authority:
        raise malformed("The request needs exactly one Host.")
    try:
        return parse_authority(authority[:1024].decode("ascii"), port)
    except (PolicyError, UnicodeError):
        raise malformed("The request's Host is not a host name with an optional port.") from None


def check_authority(authority: bytes | None, host: Host, port: int) -> None:
    """On an address that many sites share, the Host alone decides which of them answers."""
    named, named_port = named_host(authority, port)
    if named != host or named_port != port:
        raise blocked(
            "host-mismatch",
            f"The request is for {named}:{named_port}, but its connection is to {host}:{port}.",
        )


def check_target(request: HttpRequest, host: Host, port: int, tls: bool) -> None:
    """Leaves the target in origin form."""
    if request.method.upper() == b"CONNECT":
        raise blocked("no-connect", "CONNECT is refused. Connect directly, with no proxy.")
    if request.target.startswith(b"/") or (request.method, request.target) == (b"OPTIONS", b"*"):
        return
    match = _ABSOLUTE.fullmatch(request.target)
    if not match or (len(match[1]) == len("https")) != tls:
        raise malformed("The request's target is neither a path nor a URL of its connection.")
    check_authority(match[2], host, port)
    request.target = match[3] if match[3].startswith(b"/") else b"/" + match[3]


def check_framing(request: HttpRequest) -> None:
    """Refuses what a server behind the origin could take for another end of the request."""
    if not _LOOKALIKES.isdisjoint(request.values):
        raise malformed("The request has a header that only looks like a framing header.")
    if not _HOST_AND_FRAMING.isdisjoint(request.tokens(b"connection")):
        raise malformed("The request's Connection header would strip its Host or its framing.")
    if request.has_body and request.method.upper() in _BODILESS:
        # Many servers leave such a body unread, and would take it for the next request.
        request.put(b"Connection", b"close")


def check_overrides(request: HttpRequest) -> None:
    if overrides := OVERRIDE_HEADERS.intersection(request.values):
        raise blocked(
            "no-override",
            f"{min(overrides).decode()} is refused where a rule names methods or paths.",
        )


def revoked_secret(request: HttpRequest, placeholders: Mapping[str, bytes]) -> str | None:
    """The one whose placeholder the host would get. Its 401 would not say why."""
    shown = b"\n".join(
        [
            request.target,
            *request.values.values(),
            basic_login(request.values.get(b"authorization")),
        ]
    )
    return next((name for name, each in placeholders.items() if each in shown), None)


def check_trailers(trailers: list[Field]) -> None:
    if any(name in _NOT_TRAILERS for name, _, _ in trailers):
        raise malformed("The request has a trailer that is allowed only as a header.")


def limit_upgrade(request: HttpRequest) -> None:
    """After any upgrade but WebSocket, such as h2c, requests would pass unseen."""
    if b"upgrade" not in request.values:
        return
    plain_get = request.method == b"GET" and not request.has_body
    if plain_get and request.tokens(b"upgrade") == [b"websocket"]:
        return
    kept = [t for t in request.tokens(b"connection") if t not in (b"upgrade", b"http2-settings")]
    request.drop(b"upgrade", b"http2-settings", b"connection")
    if kept:
        request.put(b"Connection", b", ".join(kept))


def check_switch(request: HttpRequest, response: HttpResponse) -> None:
    """A bare 101 may come from behind a proxy that goes on reading requests."""
    key = request.values.get(b"sec-websocket-key", b"") + _WEBSOCKET_GUID
    proof = base64.b64encode(hashlib.sha1(key, usedforsecurity=False).digest())
    if (
        b"upgrade" not in request.values
        or response.tokens(b"upgrade") != [b"websocket"]
        or response.values.get(b"sec-websocket-accept") != proof
    ):
        raise failed("The host switched protocols without a WebSocket handshake.")


def may_carry(secret: Secret, host: Host, port: int, tls: bool, method: str, target: str) -> bool:
    return tls and secret.binding.covers(host, port, method, secret.judged(target))


def must_redact(secrets: Iterable[Secret], host: Host) -> bool:
    """A host can keep a value and give it back later, on any port, to any request."""
    return any(secret.is_bound_to(host) for secret in secrets)
