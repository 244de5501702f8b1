"""Ids, and the lookup of a record by what a user typed."""

import base64
import re
import secrets
from collections.abc import Sequence
from typing import Protocol, TypeVar

from caisson_lib.base.errors import CaissonError, Reason

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")


def new_id() -> str:
    """100 random bits, as 20 lowercase letters and digits."""
    return base64.b32encode(secrets.token_bytes(15)).decode().lower()[:20]


def is_name(text: str) -> bool:
    """Whether any record could have this name or id."""
    return bool(_NAME.fullmatch(text))


class Named(Protocol):
    @property
    def id(self) -> str: ...
    @property
    def scope(self) -> str: ...


N = TypeVar("N", bound=Named)


def choose(kind: str, name: str, matches: Sequence[N], scopes: Sequence[str]) -> N | None:
    """Picks by id, else from the first of `scopes` that has the name, else the only match."""
    for match in matches:
        if match.id == name:
            return match
    for scope in scopes:
        for match in matches:
            if match.scope == scope:
                return match
    if len(matches) > 1:
        raise CaissonError(
            Reason.INVALID_ARGUMENT,
            f"Scopes {matches[0].scope!r} and {matches[1].scope!r} both have a {kind} named "
            f"{name!r}. Use a key of the scope that you mean.",
        )
    return matches[0] if matches else None
