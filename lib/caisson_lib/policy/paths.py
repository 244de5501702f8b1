"""URL paths as segments. One that two servers could read in two ways is refused, never repaired."""

import re
import unicodedata
from urllib.parse import quote, unquote_to_bytes

from caisson_lib.policy.error import PolicyError, quoted

Segments = tuple[str, ...]

_PLAIN = re.compile(r"(/[A-Za-z0-9_~@:+,=-][A-Za-z0-9._~@:+,=-]*)*/?")
_BAD_ESCAPE = re.compile(r"%(?![0-9A-Fa-f]{2})")
# Looked for in each decoded segment.
_AMBIGUITIES = (
    (re.compile(r"\A[.\s]+\Z"), "a dot segment"),
    (re.compile(r"/"), "an encoded slash"),
    (re.compile(r"\\"), "a backslash"),
    (re.compile(r";"), "a ';' parameter"),
    (re.compile(r"[?#]"), "a '#' or an encoded '?'"),
    (re.compile(r"[\x00-\x1f\x7f-\x9f]"), "a control character"),
    (re.compile(r"%([0-9A-Fa-f]{2}|[uU][0-9A-Fa-f]{4})"), "double percent-encoding"),
)


class AmbiguousPath(PolicyError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"The path has {cause}, which servers read in different ways.")
        self.cause = cause


def parse_path(target: str) -> Segments:
    """The decoded segments of a request target, whose characters stand for bytes (Latin-1)."""
    path = target.partition("?")[0]
    if not path.startswith("/"):
        raise AmbiguousPath("no leading slash")
    segments = path.removesuffix("/").split("/")[1:]
    if _PLAIN.fullmatch(path):
        return tuple(segments)
    if "" in segments:
        raise AmbiguousPath("a double slash")
    if _BAD_ESCAPE.search(path):
        raise AmbiguousPath("a '%' that starts no escape")
    return tuple(map(_decoded, segments))


def _decoded(segment: str) -> str:
    try:
        text = unquote_to_bytes(segment.encode("latin-1")).decode()
    except UnicodeError:
        raise AmbiguousPath("bytes that are not UTF-8") from None
    # Some servers fold full-width dots and slashes into plain ones.
    plain = unicodedata.normalize("NFKC", text)
    for pattern, cause in _AMBIGUITIES:
        if pattern.search(plain):
            raise AmbiguousPath(cause)
    return text


def parse_prefix(text: str) -> Segments:
    """Reads a path prefix as a person writes it in a rule."""
    prefix = text.strip()
    if "?" in prefix:
        raise PolicyError(
            f"Rules do not look at queries. Write the path {quoted(prefix.partition('?')[0])}."
        )
    if "*" in prefix:
        stem = prefix.partition("*")[0].rpartition("/")[0] or "/"
        raise PolicyError(
            f"The path {quoted(text)} has a wildcard. A path covers all that is below it: "
            f"write {quoted(stem)}."
        )
    if not prefix.startswith("/"):
        raise PolicyError(f"The path {quoted(text)} must start with '/', such as /repos/acme.")
    if len(prefix) > 2048:
        raise PolicyError(f"The path {quoted(text)} is longer than 2048 characters.")
    try:
        return parse_path(prefix.encode().decode("latin-1"))
    except AmbiguousPath as error:
        raise PolicyError(
            f"The path {quoted(text)} has {error.cause}, so no request could match it."
        ) from None


def format_path(segments: Segments) -> str:
    return "/" + "/".join(quote(segment, safe="@:+,=!$&'()") for segment in segments)


def folded(segments: Segments) -> Segments:
    """What a lenient server might take a path for. Deny rules compare these."""
    return tuple(
        unicodedata.normalize("NFKC", segment).upper().casefold().strip().rstrip(". ")
        for segment in segments
    )


def is_below(path: Segments, prefix: Segments) -> bool:
    return path[: len(prefix)] == prefix
