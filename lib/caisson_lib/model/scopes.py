"""Scope paths, such as `acme/research/alice`. The root scope is the empty string."""

import re

from caisson_lib.base.errors import CaissonError, Reason

MAX_DEPTH = 16
_SEGMENT = re.compile(r"[a-z0-9][a-z0-9._-]{0,62}")


def parse_scope(text: str) -> str:
    path = text.strip().strip("/").lower()
    segments = path.split("/") if path else []
    if len(segments) > MAX_DEPTH or not all(map(_SEGMENT.fullmatch, segments)):
        raise CaissonError(
            Reason.INVALID_ARGUMENT,
            f"{text[:200]!r} is not a scope. Write up to {MAX_DEPTH} names of letters, digits, "
            "'.', '_' and '-', joined by '/', such as acme/research.",
        )
    return path


def within(scope: str, ancestor: str) -> bool:
    return not ancestor or scope == ancestor or scope.startswith(ancestor + "/")


def tenant_of(scope: str) -> str:
    """Its top-level scope. Shares go by this, so that making scopes below it gains nothing."""
    return scope.partition("/")[0]


def lineage(scope: str) -> list[str]:
    """The scope and its ancestors, nearest first, ending with the root."""
    segments = scope.split("/") if scope else []
    return ["/".join(segments[:depth]) for depth in range(len(segments), -1, -1)]


def requested_scope(text: str, own: str) -> str:
    """The scope that a request names, which must be at or below the caller's own."""
    if not text:
        return own
    scope = parse_scope(text)
    if not within(scope, own):
        raise CaissonError(
            Reason.PERMISSION_DENIED,
            f"This key belongs to scope {own!r} and cannot act in {scope or '/'!r}.",
        )
    return scope


def governed_scope(text: str, own: str) -> str:
    """The scope whose bounds a request would change. Only the root's keys change their own."""
    scope = requested_scope(text, own)
    if scope and scope == own:
        raise CaissonError(
            Reason.PERMISSION_DENIED,
            f"A key cannot change the ceiling or limits of its own scope, {scope}. Ask an admin of "
            f"a scope above it, or name one below it, such as {scope}/team.",
        )
    return scope
