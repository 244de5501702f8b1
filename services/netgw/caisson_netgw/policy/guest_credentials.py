"""Keeps a guest from logging in as someone else at a host for which it has a secret.

Such a host is allowed for the sake of one account, and an attacker's own account there is the
easiest place to put stolen data. Only the head is read: a credential in a body is not seen.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence, Set
from urllib.parse import unquote_to_bytes

from caisson_lib.policy import Host
from caisson_lib.policy.paths import AmbiguousPath, folded, parse_path
from caisson_netgw.policy.refusal import Refusal, denied
from caisson_netgw.policy.secret import PLACEHOLDER, Secret
from caisson_netgw.protocols.http import HttpRequest, basic_login, field

RULE = "guest-credential"
# How names end, with `-` for `_` and `.`. A bare `token` or `key` is as often a cursor or an index.
_NAME = re.compile(
    rb"(authorization|authentication|password|(\A|-)auth"
    rb"|(api|auth|access|subscription|functions)-?key|(api|client)-?secret"
    rb"|(api|auth|access|bearer|private|job|deploy|security|vault|s3session)-?token"
    rb"|x-(amz|goog)-credential|awsaccesskeyid|googleaccessid)\Z"
)
_GOOGLE = ".googleapis.com"
# Long enough to be a key, where a scheme or a label would not be.
_KEY_LIKE = re.compile(rb"[A-Za-z0-9_+-]{20}")
# Hosts that issue these take one as the user's name, whatever the password.
_TOKEN_AS_USER = re.compile(rb"\s*(gh[oprsu]_|github_pat_|gl[a-z]+-\S{20}|hf_|[rs]k[-_]\S{20})")
# What may follow a key that is given as the user's name, such as `x-oauth-basic`.
_FILLER = re.compile(rb"[A-Za-z_-]{0,16}")
_SIGNED = re.compile(
    rb"AWS4-[A-Z0-9-]+ +Credential=%(id)s/[\w./-]+, *SignedHeaders=[^ ,=]+, *Signature=\w+"
    rb"|AWS %(id)s:[\w+/=]+" % {b"id": PLACEHOLDER.pattern}
)


def guarding(secrets: Iterable[Secret], host: Host) -> list[Secret]:
    return [s for s in secrets if not s.binding.allows_guest_credentials and s.is_sent_to(host)]


def check(
    request: HttpRequest,
    host: Host,
    guards: Sequence[Secret],
    held: Set[bytes],
    exempt: Collection[bytes],
) -> None:
    """`held` are the sandbox's placeholders.

    `exempt` are headers that the gateway is about to overwrite, or whose value the host issued.
    """
    headers = {_plain(s.binding.header[0].encode()) for s in guards if s.binding.header}
    for name, value, _ in request.fields:
        plain = _plain(name)
        # The gateway's host is no proxy, and ignores that one.
        if name in exempt or plain == b"proxy-authorization":
            continue
        if (plain in headers or _NAME.search(plain)) and _is_foreign(value, held):
            raise _refusal(guards, host, f"its {name[:64].decode()} header")
    named = {_plain(name.encode()) for secret in guards for name in secret.binding.in_query}
    if host.text.endswith(_GOOGLE):
        named.add(b"key")
    for name, value in _parameters(request.target):
        if (name in named or _NAME.search(name)) and _is_foreign(value, held):
            raise _refusal(guards, host, "its query")
    if starts := [start.lower() for secret in guards for start in secret.binding.in_path]:
        _check_path(request.target.decode("latin-1"), starts, guards, host)


def drop_cookies(request: HttpRequest, held: Set[bytes]) -> bool:
    """A cookie can be a login too. It is not refused, as clients send back a CDN's own unasked."""
    if b"cookie" not in request.values:
        return False
    sent = [
        cookie.strip()
        for name, value, _ in request.fields
        if name == b"cookie"
        for cookie in value.split(b";")
    ]
    kept = [each for each in sent if not _is_foreign(each.partition(b"=")[2] or each, held)]
    if len(kept) == len(sent):
        return False
    others = [each for each in request.fields if each[0] != b"cookie"]
    request.set_fields(others + [field(b"Cookie", b"; ".join(kept))] * bool(kept))
    return True


def _plain(name: bytes) -> bytes:
    """As a lenient server reads a name."""
    name = name.lower().partition(b"[")[0].strip(b"$ ")
    return name.replace(b"_", b"-").replace(b".", b"-").replace(b" ", b"-")


def _parameters(target: bytes) -> Iterator[tuple[bytes, bytes]]:
    for pair in filter(None, re.split(rb"[&;]", target.partition(b"?")[2])):
        name, _, value = pair.replace(b"+", b" ").partition(b"=")
        yield _plain(unquote_to_bytes(name)), unquote_to_bytes(value)


def _is_foreign(value: bytes, held: Set[bytes]) -> bool:
    """A placeholder does not excuse a key that stands beside it."""
    login = basic_login(value)
    # Anyone can choose a password that looks like a placeholder.
    if not set(PLACEHOLDER.findall(login or value)) <= held:
        return True
    if value.lower().strip() in (b"", b"bearer") or _SIGNED.fullmatch(value):
        return False
    if login:
        user, _, password = login.partition(b":")
        if PLACEHOLDER.fullmatch(password):
            return bool(_TOKEN_AS_USER.match(user))
        if not PLACEHOLDER.search(password):
            return not (PLACEHOLDER.fullmatch(user) and _FILLER.fullmatch(password))
        value = login
    elif value[:5].lower() == b"basic":
        # Lenient decoders skip what is not base64, and stop at its padding.
        return not PLACEHOLDER.fullmatch(value[5:].strip())
    rest, placeholders = PLACEHOLDER.subn(b" ", value)
    return not placeholders or bool(_KEY_LIKE.search(rest))


def _check_path(target: str, starts: Sequence[str], guards: Sequence[Secret], host: Host) -> None:
    try:
        path = "/" + "/".join(folded(parse_path(target)))
    except AmbiguousPath as error:
        raise denied(error.message, RULE) from None
    found = [path[len(start) :].partition("/")[0] for start in starts if path.startswith(start)]
    if any(found) and not any(PLACEHOLDER.fullmatch(each.encode()) for each in found):
        raise _refusal(guards, host, "its path")


def _refusal(guards: Sequence[Secret], host: Host, place: str) -> Refusal:
    name = guards[0].name
    return denied(
        f"The request has a credential of its own in {place}, and the secret {name} is bound to "
        f"{host}. Send ${name}, or set the secret with --allow-guest-credentials.",
        RULE,
    )
