"""Swaps placeholders for values in a request's headers."""

import base64
import binascii
from collections.abc import Sequence

from caisson_netgw.policy.refusal import malformed
from caisson_netgw.policy.secret import Secret
from caisson_netgw.protocols.messages import HOP_BY_HOP, Request, field
from caisson_netgw.secrets.redact.matcher import Needles

_MAX_SWAPS = 16
_NEVER_SWAPPED = HOP_BY_HOP | {b"host", b"content-length", b"range"}


def inject(
    request: Request, secrets: Sequence[Secret], needles: Needles
) -> tuple[Request, list[Secret]]:
    """Returns the request to send, and which of `secrets` it carries. The original is untouched."""
    if not secrets:
        return request, []
    fields = list(request.fields)
    swaps: dict[Secret, int] = {}
    for index, (name, value, line) in enumerate(fields):
        if name not in _NEVER_SWAPPED:
            new = _swap(value, secrets, swaps)
            if new is value and name == b"authorization":
                new = _swap_basic(value, secrets, swaps, needles)
            if new is not value:
                fields[index] = field(line[: len(name)], new)
    for secret in secrets:
        if secret.binding.header:
            name, prefix, suffix = (part.encode() for part in secret.binding.header)
            fixed = field(name, prefix + secret.value + suffix)
            fields = [*(each for each in fields if each[0] != fixed[0]), fixed]
            swaps[secret] = 1
    return request.with_fields(fields) if swaps else request, list(swaps)


def basic_login(authorization: bytes | None) -> bytes:
    """Nothing unless the header holds Basic credentials."""
    if not authorization or authorization[:6].lower() != b"basic ":
        return b""
    try:
        return base64.b64decode(authorization[6:].lstrip(), validate=True)
    except binascii.Error:
        return b""


def _swap(text: bytes, secrets: Sequence[Secret], swaps: dict[Secret, int]) -> bytes:
    for secret in secrets:
        if secret.placeholder in text:
            swaps[secret] = swaps.get(secret, 0) + text.count(secret.placeholder)
            if swaps[secret] > _MAX_SWAPS:
                raise malformed(f"The request holds a placeholder more than {_MAX_SWAPS} times.")
            text = text.replace(secret.placeholder, secret.value)
    return text


def _swap_basic(
    value: bytes, secrets: Sequence[Secret], swaps: dict[Secret, int], needles: Needles
) -> bytes:
    login = basic_login(value)
    if not (inside := [secret for secret in secrets if secret.placeholder in login]):
        return value
    shown = value[6:].lstrip()
    sent = base64.b64encode(_swap(login, inside, swaps))
    needles.add_login(sent, shown)
    return value.removesuffix(shown) + sent
