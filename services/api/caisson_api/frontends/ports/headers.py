"""Which headers reach a guest, and which of a guest's reach a client. No I/O."""

import re
from collections.abc import Iterator, Sequence

from caisson_api.model.links import COOKIE_NAMES
from caisson_api.model.port_target import PortTarget
from caisson_lib.base.errors import CaissonError, Reason

Field = tuple[bytes, bytes]

MAX_HEAD_BYTES = 64 << 10
_HOP_BY_HOP = {
    *(b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-authorization"),
    *(b"proxy-connection", b"te", b"trailer", b"transfer-encoding", b"upgrade"),
}
_SET_HERE = {b"host", b"expect", b"x-forwarded-host", b"x-forwarded-proto"}
_OWN_PREFIXES = (b"caisson-", b"e2b-")
# An API key in either spelling, or a token.
_CREDENTIAL = re.compile(rb"(?:caisson_|e2b_|_2)[0-9a-f]{40}", re.IGNORECASE)
_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
# What reaches past one reply, to its whole origin or to whichever proxy is in front.
_NEVER = re.compile(rb"date|alt-svc|clear-site-data|x-accel-.*|x-sendfile|x-reproxy-url")
_NOT_ON_THE_APIS_ORIGIN = re.compile(
    rb"set-cookie2?|strict-transport-security|service-worker-allowed|nel|report-to|accept-ch"
    rb"|reporting-endpoints|access-control-.*|(.*-)?cache-control|surrogate-control|expires"
    rb"|x-content-type-options"
)
# Should a browser ever show such a reply, it gets an origin of its own and runs no script.
INERT = [
    (b"content-security-policy", b"sandbox"),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-store"),
]


def for_guest(
    fields: Sequence[Field], target: PortTarget, host_header: str, scheme: str
) -> list[Field]:
    """Names are in lower case, as ASGI gives them."""
    asked = next((value for name, value in fields if name == b"host"), b"")
    template = host_header or ("" if target.by_name else "localhost:${PORT}")
    host = template.replace("${PORT}", str(target.port)).encode() or asked
    kept = [(b"host", host)]
    if target.by_name:
        kept += [(b"x-forwarded-host", asked), (b"x-forwarded-proto", scheme.encode())]
    for name, value in _end_to_end(fields):
        if name == b"cookie":
            # On the api's origin, every cookie is the api's.
            value = _without_own_cookies(value) if target.by_name else b""
            if not value:
                continue
        if not (name in _SET_HERE or name.startswith(_OWN_PREFIXES) or _CREDENTIAL.search(value)):
            kept.append((name, value))
    return kept


def for_client(status: int, fields: Sequence[Field], target: PortTarget) -> list[Field]:
    """Takes a head that h11 has parsed, and refuses what it tolerates."""
    names = {name for name, _ in fields}
    if status > 599:
        raise bad_reply(f"it has the status {status}")
    if {b"content-length", b"transfer-encoding"} <= names:
        raise bad_reply("it has both Content-Length and Transfer-Encoding")
    if sum(len(name) + len(value) + 4 for name, value in fields) > MAX_HEAD_BYTES:
        raise bad_reply(f"its head is over {MAX_HEAD_BYTES} bytes")
    if any(_CONTROL.search(value) for _, value in fields):
        raise bad_reply("a header has a control character")
    kept = [(b"x-accel-buffering", b"no"), *(() if target.by_name else INERT)]
    for name, value in _end_to_end(fields):
        if _NEVER.fullmatch(name) or (name == b"content-length" and status in (101, 204, 304)):
            continue
        if not target.by_name and _NOT_ON_THE_APIS_ORIGIN.fullmatch(name):
            continue
        if name != b"set-cookie":
            kept.append((name, value))
        elif _cookie_name(value) not in COOKIE_NAMES:
            kept.append((name, _for_this_host_only(value)))
    return kept


def bad_reply(problem: str) -> CaissonError:
    return CaissonError(
        Reason.GUEST_FAULT,
        f"The server in the sandbox did not give a valid HTTP/1 reply: {problem}. "
        "For other protocols, use `caisson forward`.",
    )


def _end_to_end(fields: Sequence[Field]) -> Iterator[Field]:
    listed = b",".join(value for name, value in fields if name == b"connection")
    dropped = _HOP_BY_HOP | {name.strip() for name in listed.lower().split(b",")}
    dropped.discard(b"content-length")
    return (field for field in fields if field[0] not in dropped)


def _cookie_name(text: bytes) -> str:
    return text.partition(b"=")[0].strip().decode("latin-1")


def _without_own_cookies(header: bytes) -> bytes:
    cookies = (each for each in header.split(b";") if _cookie_name(each) not in COOKIE_NAMES)
    return b";".join(cookies).strip()


def _for_this_host_only(cookie: bytes) -> bytes:
    pair, *attributes = cookie.split(b";")
    return b";".join(
        [pair, *(each for each in attributes if _cookie_name(each).lower() != "domain")]
    )
