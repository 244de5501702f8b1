"""The little that Caisson reads in a Dockerfile. BuildKit parses it, and finds its faults.

Every change keeps the lines where they were, so that an error names the user's own.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from caisson_vmm.model.variables import ExpansionError, expand

TEMPLATE = "template:"
# Stands for the recipe's archive, template or snapshot. No template's name starts so.
SOURCE = "_source"
LATEST_FRONTEND = "docker/dockerfile:1"

_MAX_ARGUMENTS = 1024
_FLAGS = re.IGNORECASE | re.MULTILINE
# Between words. A continued line may be followed by blank lines and comments.
_GAP = r"(?:[ \t]|[\\`][ \t\r]*+\n(?:[ \t\r]*+(?:#.*+)?\n)*+)++"
_FROM = re.compile(rf"^[ \t]*FROM{_GAP}(?:--\S+{_GAP})*+(?P<image>[^\s\\]+)", _FLAGS)
_ARG = re.compile(r"^[ \t]*ARG[ \t]+(.*)", _FLAGS)
_DIRECTIVE = re.compile(r"#[ \t]*(syntax|escape|check)[ \t]*=(.*)", re.IGNORECASE)
_OFFICIAL_FRONTEND = re.compile(r"(docker\.io/)?docker/dockerfile(-upstream)?([:@]|$)")
# The built-in frontend takes any mode, and ignores one that is not in octal.
_SYMBOLIC_MODE = re.compile(
    rf"^[ \t]*(?:COPY|ADD){_GAP}(?:--\S+{_GAP})*--chmod=(?![\"']?[0-7]+\b)", _FLAGS
)
_NAMES_IMAGE = re.compile(r"^[ \t]*(?:FROM|ARG)\b.*|from=\S+", _FLAGS)
_TAGGED = re.compile(rf"(?<![\w./]){TEMPLATE}([\w.-]+:[\w.-]+)", re.ASCII)


class Prepared(NamedTuple):
    text: str
    arguments: dict[str, str]
    # Each `NAME:TAG` by the alias that stands for it, since an image's name has only one colon.
    aliases: dict[str, str]
    # The frontends to try in turn. An empty one is BuildKit's own, which needs no registry.
    frontends: list[str]


def prepare(text: str, arguments: Mapping[str, str], first_from: str = "") -> Prepared:
    text, syntax = _without_syntax(text.removeprefix("\ufeff"))
    if first_from and (match := _FROM.search(text)):
        text = text[: match.start("image")] + first_from + text[match.end("image") :]
    names: dict[str, str] = {}

    def aliased(part: str) -> str:
        return _TAGGED.sub(lambda m: TEMPLATE + names.setdefault(m[1], f"_{len(names)}"), part)

    text = _NAMES_IMAGE.sub(lambda match: aliased(match[0]), text)
    given = {
        name: aliased(value) if _TAGGED.fullmatch(value) else value
        for name, value in arguments.items()
    }
    built_in_will_do = not syntax or _OFFICIAL_FRONTEND.match(syntax)
    frontends = [""] if built_in_will_do and not _SYMBOLIC_MODE.search(text) else []
    aliases = {alias: name for name, alias in names.items()}
    return Prepared(text, given, aliases, [*frontends, syntax or LATEST_FRONTEND])


def _without_syntax(text: str) -> tuple[str, str]:
    lines = text.split("\n")
    count = next((at for at, line in enumerate(lines) if not _DIRECTIVE.match(line)), len(lines))
    found = {m[1].lower(): m[2].strip() for line in lines[:count] if (m := _DIRECTIVE.match(line))}
    # The built-in frontend stops at a directive that it does not know, so `escape` goes first.
    kept = [f"# escape={found['escape']}"] if "escape" in found else []
    return "\n".join([*kept, *["#"] * (count - len(kept)), *lines[count:]]), found.get("syntax", "")


def first_image(text: str, arguments: Mapping[str, str]) -> str:
    """What the first FROM names, or nothing if only BuildKit can tell."""
    if match := _FROM.search(text := text.removeprefix("\ufeff")):
        with suppress(ExpansionError):
            known: dict[str, str] = {}
            for word in " ".join(_ARG.findall(text, 0, match.start())).split()[:_MAX_ARGUMENTS]:
                name, _, default = _unquoted(word).partition("=")
                known[name] = arguments[name] if name in arguments else expand(default, known)
            return expand(_unquoted(match["image"]), known)
    return ""


def _unquoted(word: str) -> str:
    return word.replace('"', "").replace("'", "")


def has_instruction(text: str, *keywords: str) -> bool:
    return bool(re.search(rf"^[ \t]*(?:{'|'.join(keywords)})\s", text, _FLAGS))
