"""Injects secrets: puts values in place of placeholders in a request's headers and URL."""

import base64
from collections.abc import Sequence

from caisson_lib.policy.paths import AmbiguousPath, parse_path
from caisson_netgw.policy.refusal import malformed
from caisson_netgw.policy.secret import Secret
from caisson_netgw.protocols.http import HOP_BY_HOP, HttpRequest, basic_login, field, lines
from caisson_netgw.secrets.redact.matcher import SecretMatcher

_MAX_USES = 16
_NEVER_INJECTED = HOP_BY_HOP | {b"host", b"content-length", b"range"}


def inject(
    request: HttpRequest, secrets: Sequence[Secret], matcher: SecretMatcher
) -> tuple[HttpRequest, list[Secret]]:
    """Returns the request to send, and which of `secrets` it carries. The original is untouched."""
    # An AWS key signs, and is never sent.
    if not (secrets := [secret for secret in secrets if not secret.aws_key]):
        return request, []
    fields = list(request.fields)
    counts: dict[Secret, int] = {}
    target = _replace_in_url(request.target, secrets, counts)
    for index, (name, value, line) in enumerate(fields):
        if name not in _NEVER_INJECTED:
            new = _replace(value, secrets, counts)
            if new is value and name == b"authorization":
                new = _replace_in_basic(value, secrets, counts, matcher)
            if new is not value:
                fields[index] = field(line[: len(name)], new)
    for secret in secrets:
        if secret.binding.header:
            name, prefix, suffix = (part.encode() for part in secret.binding.header)
            fixed = field(name, prefix + secret.value + suffix)
            fields = [*(each for each in fields if each[0] != fixed[0]), fixed]
            counts[secret] = 1
    if not counts:
        return request, []
    outgoing = request.with_fields(fields)
    outgoing.target = target
    return outgoing, list(counts)


def asks_for(request: HttpRequest, secret: Secret) -> bool:
    login = basic_login(request.values.get(b"authorization"))
    shown = request.target + lines(request.fields) + login
    return bool(secret.binding.header) or secret.placeholder in shown


def _replace_in_url(target: bytes, secrets: Sequence[Secret], counts: dict[Secret, int]) -> bytes:
    """Only at the places named. Elsewhere, as in a message's `text`, a host would pass it on."""
    path, mark, query = target.partition(b"?")
    for secret in secrets:
        if secret.placeholder not in target:
            continue
        for start in map(str.encode, secret.binding.in_path):
            if (path + b"/").startswith(start + secret.placeholder + b"/") and _is_plain(path):
                path = start + secret.path_value + path[len(start + secret.placeholder) :]
                _count(secret, 1, counts)
        pairs = query.split(b"&")
        for name in map(str.encode, secret.binding.in_query):
            if (pair := name + b"=" + secret.placeholder) in pairs:
                _count(secret, pairs.count(pair), counts)
                new = name + b"=" + secret.query_value
                pairs = [new if each == pair else each for each in pairs]
        query = b"&".join(pairs)
    return path + mark + query


def _is_plain(path: bytes) -> bool:
    """After `/../`, the value would be part of the URL of some other page."""
    try:
        parse_path(path.decode("latin-1"))
    except AmbiguousPath:
        return False
    return True


def _count(secret: Secret, more: int, counts: dict[Secret, int]) -> None:
    counts[secret] = counts.get(secret, 0) + more
    if counts[secret] > _MAX_USES:
        raise malformed(f"The request holds a placeholder more than {_MAX_USES} times.")


def _replace(text: bytes, secrets: Sequence[Secret], counts: dict[Secret, int]) -> bytes:
    for secret in secrets:
        if secret.placeholder in text:
            _count(secret, text.count(secret.placeholder), counts)
            text = text.replace(secret.placeholder, secret.value)
    return text


def _replace_in_basic(
    value: bytes, secrets: Sequence[Secret], counts: dict[Secret, int], matcher: SecretMatcher
) -> bytes:
    login = basic_login(value)
    if not (inside := [secret for secret in secrets if secret.placeholder in login]):
        return value
    shown = value[6:].lstrip()
    sent = base64.b64encode(_replace(login, inside, counts))
    matcher.add_login(sent, shown)
    return value.removesuffix(shown) + sent
