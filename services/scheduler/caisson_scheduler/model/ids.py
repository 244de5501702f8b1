"""Ids and names."""

import base64
import re
import secrets

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")


def new_id() -> str:
    """100 random bits, as 20 lowercase letters and digits."""
    return base64.b32encode(secrets.token_bytes(15)).decode().lower()[:20]


def is_name(text: str) -> bool:
    """Whether any record could have this name or id."""
    return bool(_NAME.fullmatch(text))
