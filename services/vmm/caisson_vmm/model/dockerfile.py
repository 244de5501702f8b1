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
_MAX_STAGES = 64
_PLATFORM = "linux/amd64"
_OURS = (_PLATFORM, "linux/x86_64", "amd64")
_PLATFORM_ARGUMENTS = [
    side + part for side in ("BUILD", "TARGET") for part in ("PLATFORM", "OS", "ARCH", "VARIANT")
]
_FLAGS = re.IGNORECASE | re.MULTILINE
# A continued line may be followed by blank lines and comments.
_BREAK = r"[\\`][ \t\r]*+\n(?:[ \t\r]*+(?:#.*+)?\n)*+"
_GAP = rf"(?:[ \t]|{_BREAK})++"
_FROM = re.compile(rf"^[ \t]*FROM{_GAP}(?:--\S+{_GAP})*+(?P<image>[^\s\\]+)", _FLAGS)
_STAGE = re.compile(
    r"\s*+FROM\s++(?:--platform=(?P<platform>\S++)\s++)?(?P<image>\S++)"
    r"(?:\s++AS\s++(?P<name>\S++))?\s*+",
    re.IGNORECASE,
)
_HERE_DOCUMENT = re.compile(r"(?<!\S)\d?<<-?[\"']?([A-Za-z_][\w.-]*+)")
_ARG = re.compile(r"^[ \t]*ARG[ \t]+(.*)", _FLAGS)
_COMMENT = re.compile(r"^[ \t]*#.*", _FLAGS)
_VARIABLE = re.compile(r"\$\{?(\w+)", re.ASCII)
_DIRECTIVE = re.compile(r"#[ \t]*(syntax|escape|check)[ \t]*=(.*)", re.IGNORECASE)
# Docker's own, or a mirror's copy of it.
_OFFICIAL_FRONTEND = re.compile(r"(?:^|/)docker/dockerfile(?:-upstream)?(?::1\.(\d{1,4})|[:@]|$)")
_BUILT_IN_MINOR = 7
# Newer syntax that the built-in frontend takes, and then ignores.
_MISREAD = [
    re.compile(pattern, _FLAGS)
    for pattern in (
        rf"^[ \t]*(?:COPY|ADD){_GAP}(?:--\S+{_GAP})*--chmod=[\"'\d]*\$",
        rf"^[ \t]*ADD{_GAP}(?:--\S+{_GAP})*+[^\s?]+\.git\?",
        r"^[ \t]*ARG[ \t].*\bTARGETSTAGE\b",
    )
]
_NAMES_IMAGE = re.compile(rf"^[ \t]*(?:FROM|ARG)\b(?:{_BREAK}|.)*+|from=\S+", _FLAGS)
# An image's name has one colon, so this stands for the second in `template:NAME:TAG`.
_COLON = "_-_-_"
_NAME = r"(?:[\w.-]|\$\{[^}\s]{0,200}\}|\$(?!\{))++"
_TAGGED = re.compile(rf"(?<![\w./])({TEMPLATE}{_NAME}):", re.ASCII)
_NAME_VARIABLE = re.compile(rf"{TEMPLATE}\$\{{?(\w+)", re.ASCII)
_DEFAULT = re.compile(r"\b(\w++)(=[\"']?[\w.-]++):", re.ASCII)


class Prepared(NamedTuple):
    text: str
    arguments: dict[str, str]
    # The frontends to try in turn. An empty one is BuildKit's own, which needs no registry.
    frontends: list[str]


def prepare(text: str, arguments: Mapping[str, str], first_from: str = "") -> Prepared:
    text, syntax = _without_syntax(text.removeprefix("\ufeff"))
    if first_from and (match := _FROM.search(text)):
        text = text[: match.start("image")] + first_from + text[match.end("image") :]
    names = set(_NAME_VARIABLE.findall(text))

    def with_one_colon(line: re.Match[str]) -> str:
        part = _TAGGED.sub(rf"\1{_COLON}", line[0])
        return _DEFAULT.sub(lambda m: m[1] + m[2] + _COLON if m[1] in names else m[0], part)

    given = {
        name: value.replace(":", _COLON) if name in names else value
        for name, value in arguments.items()
    }
    given |= {n: _TAGGED.sub(rf"\1{_COLON}", v) for n, v in given.items() if _TAGGED.match(v)}
    return Prepared(_NAMES_IMAGE.sub(with_one_colon, text), given, _frontends(text, syntax))


def template_name(tag: str) -> str:
    """Takes what follows `template:` in a prepared Dockerfile."""
    return tag.replace(_COLON, ":")


def _frontends(text: str, syntax: str) -> list[str]:
    named = syntax or LATEST_FRONTEND
    official = _OFFICIAL_FRONTEND.search(named)
    if official and _redefines_argument(text):
        return [LATEST_FRONTEND if official[1] else named]
    if not official or any(each.search(text) for each in _MISREAD):
        return [named]
    return [named, ""] if int(official[1] or 0) > _BUILT_IN_MINOR else ["", named]


def _without_syntax(text: str) -> tuple[str, str]:
    lines = text.split("\n")
    count = next((at for at, line in enumerate(lines) if not _DIRECTIVE.match(line)), len(lines))
    found = {m[1].lower(): m[2].strip() for line in lines[:count] if (m := _DIRECTIVE.match(line))}
    # The built-in frontend stops at a directive that it does not know, so `escape` goes first.
    kept = [f"# escape={found['escape']}"] if "escape" in found else []
    return "\n".join([*kept, *["#"] * (count - len(kept)), *lines[count:]]), found.get("syntax", "")


def first_image(text: str, arguments: Mapping[str, str]) -> str:
    """What the first FROM names, or nothing if only BuildKit can tell."""
    declared, image = _head(text)
    return _expanded(image, declared, arguments)


def base_image(text: str, arguments: Mapping[str, str], target: str) -> str:
    """The image that the target's stages begin with. It is a guess, and empty if there is none."""
    declared = [("BUILDPLATFORM", _PLATFORM), ("TARGETPLATFORM", _PLATFORM), *_head(text)[0]]
    bases: dict[str, str] = {}
    image, delimiters, stages = "", list[str](), 0
    for line in _joined(text).splitlines():
        if delimiters:
            delimiters = delimiters[line.strip() == delimiters[0] :]
        elif stage := _STAGE.fullmatch(_unquoted(line)):
            # The name would stand for the same disk on every platform.
            if _expanded(stage["platform"] or _PLATFORM, declared, arguments) not in _OURS:
                return ""
            image = _expanded(stage["image"], declared, arguments)
            image = bases[(stage["name"] or "").lower()] = image and bases.get(image, image)
            if (stages := stages + 1) > _MAX_STAGES:
                return ""
        else:
            delimiters = _HERE_DOCUMENT.findall(line)[:_MAX_STAGES]
    image = bases.get(target.lower(), "") if target else image
    return "" if image == "scratch" else image


def _expanded(word: str, declared: list[tuple[str, str]], arguments: Mapping[str, str]) -> str:
    # The others may be written in a way that only BuildKit can expand.
    needed = set(_VARIABLE.findall(word))
    for name, default in reversed(declared):
        needed.update(_VARIABLE.findall(default) if name in needed else ())
    with suppress(ExpansionError):
        known: dict[str, str] = {}
        for name, default in declared:
            if name in needed:
                known[name] = arguments[name] if name in arguments else expand(default, known)
        return expand(word, known)
    return ""


def _redefines_argument(text: str) -> bool:
    """As in `ARG A=${A:-x}` after `ARG A`. An old frontend's outline follows that for ever."""
    known, used = set(_PLATFORM_ARGUMENTS), set[str]()
    for name, default in _head(text)[0]:
        used |= known.intersection(_VARIABLE.findall(default))
        if default and name in used:
            return True
        known.add(name)
    return False


def _head(text: str) -> tuple[list[tuple[str, str]], str]:
    """Each ARG before the first FROM with its default, and that FROM's image. None is expanded."""
    text = _joined(text)
    if not (match := _FROM.search(text)):
        return [], ""
    words = " ".join(_ARG.findall(text, 0, match.start())).split()[:_MAX_ARGUMENTS]
    return [_unquoted(word).partition("=")[::2] for word in words], _unquoted(match["image"])


def _joined(text: str) -> str:
    # A comment is never continued, whatever it ends with.
    return re.sub(_BREAK, "", _COMMENT.sub("", text.removeprefix("\ufeff")))


def _unquoted(word: str) -> str:
    return word.replace('"', "").replace("'", "")


def has_instruction(text: str, *keywords: str) -> bool:
    return bool(re.search(rf"^[ \t]*(?:{'|'.join(keywords)})\s", text, _FLAGS))
