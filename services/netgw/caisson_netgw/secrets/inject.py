"""Injects secrets: puts values in place of placeholders in a request's headers."""

import base64
from collections.abc import Sequence

from caisson_netgw.policy.refusal import malformed
from caisson_netgw.policy.secret import Secret
from caisson_netgw.protocols.http import HOP_BY_HOP, HttpRequest, basic_login, field
from caisson_netgw.secrets.redact.matcher import SecretMatcher

_MAX_USES = 16
_NEVER_INJECTED = HOP_BY_HOP | {b"host", b"content-length", b"range"}


def inject(
    request: HttpRequest, secrets: Sequence[Secret], matcher: SecretMatcher
) -> tuple[HttpRequest, list[Secret]]:
    """Returns the request to send, and which of `secrets` it carries. The original is untouched."""
    if not secrets:
        return request, []
    fields = list(request.fields)
    counts: dict[Secret, int] = {}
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
    return request.with_fields(fields) if counts else request, list(counts)


def _replace(text: bytes, secrets: Sequence[Secret], counts: dict[Secret, int]) -> bytes:
    for secret in secrets:
        if secret.placeholder in text:
            counts[secret] = counts.get(secret, 0) + text.count(secret.placeholder)
            if counts[secret] > _MAX_USES:
                raise malformed(f"The request holds a placeholder more than {_MAX_USES} times.")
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
