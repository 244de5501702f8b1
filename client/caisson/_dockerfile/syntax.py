"""A Dockerfile's lines and words, by Docker's own reference."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from caisson._model.variables import literal
from caisson.errors import InvalidArgumentError

_CONTINUED = re.compile(r"\\[ \t]*$")
_ESCAPE_DIRECTIVE = re.compile(r"#\s*escape\s*=\s*`", re.IGNORECASE)
_FLAG = re.compile(r"--([A-Za-z-]+)(?:=(\S*))?(?:\s+|$)")
_PIECE = re.compile(r"\\.|\$[A-Za-z_]\w*|\$\{|.", re.ASCII | re.DOTALL)


class Instruction(NamedTuple):
    line: int
    # In upper case.
    keyword: str
    rest: str


def instructions(text: str) -> Iterator[Instruction]:
    """Joins continued lines. Comments and blank lines may stand between them."""
    first, parts = 0, list[str]()
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff")), 1):
        if not first and _ESCAPE_DIRECTIVE.match(line):
            raise InvalidArgumentError(
                f"Line {number}: the escape directive is not supported. Continue lines with \\."
            )
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        first = first if parts else number
        part, continued = _CONTINUED.subn("", line)
        parts.append(part)
        if not continued:
            yield from _instruction(first, parts)
            parts = []
    yield from _instruction(first, parts)


def _instruction(line: int, parts: list[str]) -> Iterator[Instruction]:
    if fields := "".join(parts).strip().split(None, 1):
        yield Instruction(line, fields[0].upper(), "".join(fields[1:]))


def flags(rest: str) -> tuple[dict[str, str], str]:
    """The leading `--name=value` options, and what follows them."""
    found, position = {}, 0
    while match := _FLAG.match(rest, position):
        found[match[1].lower()], position = match[2] or "", match.end()
    return found, rest[position:]


def json_form(rest: str) -> list[str] | None:
    try:
        items = json.loads(rest) if rest.startswith("[") else None
    except (ValueError, RecursionError):
        return None
    return items if items is not None and all(isinstance(item, str) for item in items) else None


def words(text: str, split: bool = True) -> list[str]:
    """Takes away the quotes. Each word is left in the spelling of `caisson._model.variables`."""
    found: list[list[str]] = []
    quote, between, position = "", True, 0
    while match := _PIECE.match(text, position):
        piece = text[position] if quote == "'" else match[0]
        position += len(piece)
        if split and not quote and piece.isspace():
            between = True
            continue
        if between:
            found.append([])
        between = False
        if piece == quote or (not quote and piece in ("'", '"')):
            quote = "" if quote else piece
        else:
            found[-1].append(_spelled(piece, quote))
    if quote:
        raise InvalidArgumentError(f"a {quote} is not closed.")
    return ["".join(word) for word in found]


def one_word(text: str) -> str:
    return "".join(words(text, split=False))


def _spelled(piece: str, quote: str) -> str:
    if quote == "'" or piece in ("$", "\\"):
        return literal(piece)
    if piece.startswith("\\"):
        return literal(piece if quote and piece[1] not in '"$\\' else piece[1])
    # In braces, or the name would run on into whatever follows a quote.
    return f"${{{piece[1:]}}}" if piece.startswith("$") and piece != "${" else piece
