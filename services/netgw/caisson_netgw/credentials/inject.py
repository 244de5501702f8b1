"""Swaps placeholders for values in a request's headers."""

import base64
import binascii
from collections.abc import Sequence

from caisson_netgw.credentials.scrub import Needles
from caisson_netgw.credentials.secret import Secret
from caisson_netgw.http.messages import HOP_BY_HOP, Field, Request, field
from caisson_netgw.refusal import malformed

_MAX_SWAPS = 16
_NEVER_SWAPPED = HOP_BY_HOP | {b"host", b"content-length", b"range"}


def inject(
    request: Request, secrets: Sequence[Secret], needles: Needles
) -> tuple[Request, list[Secret]]:
    """Returns the request to send, and which of `secrets` it carries. The original is untouched."""
    fields = request.fields
    used = []
    for secret in secrets:
        swapped = _swap(fields, secret, needles)
        if secret.binding.header:
            name, prefix, suffix = (part.encode() for part in secret.binding.header)
            fixed = field(name, prefix + secret.value + suffix)
            swapped = [*(each for each in swapped if each[0] != fixed[0]), fixed]
        if swapped != fields:
            fields = swapped
            used.append(secret)
    return request.with_fields(fields) if used else request, used


def _swap(fields: list[Field], secret: Secret, needles: Needles) -> list[Field]:
    swapped = list(fields)
    swaps = 0
    for index, (name, value, line) in enumerate(fields):
        if secret.placeholder in value and name not in _NEVER_SWAPPED:
            swaps += value.count(secret.placeholder)
            _check_swaps(swaps)
            new = value.replace(secret.placeholder, secret.value)
        elif name == b"authorization" and secret.placeholder in (plain := _basic(value)):
            swaps += plain.count(secret.placeholder)
            _check_swaps(swaps)
            shown = value[6:].lstrip()
            sent = base64.b64encode(plain.replace(secret.placeholder, secret.value))
            needles.add_credentials(sent, shown)
            new = value.removesuffix(shown) + sent
        else:
            continue
        swapped[index] = field(line[: len(name)], new)
    return swapped


def _check_swaps(swaps: int) -> None:
    if swaps > _MAX_SWAPS:
        raise malformed(f"The request holds one placeholder more than {_MAX_SWAPS} times.")


def _basic(value: bytes) -> bytes:
    if value[:6].lower() != b"basic ":
        return b""
    try:
        return base64.b64decode(value[6:].lstrip(), validate=True)
    except binascii.Error:
        return b""
