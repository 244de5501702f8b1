"""The folder that COPY reads from, less what its .dockerignore names."""

import fnmatch
import glob
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

# Each file's name in an upload, and where it is.
Entries = Iterator[tuple[str, Path]]
_GO_ONLY = re.compile(r"\\(?P<escaped>.)|\[!(?P<set>[^]]+)\]|\[\^")


def _parts(pattern: str) -> list[str]:
    return [part for part in posixpath.normpath(pattern).split("/") if part not in ("", ".")]


def _rule(pattern: str) -> list[str]:
    """In a rule `**` spans folders even with more after it, as in `**.key`."""
    return _parts(re.sub(r"(?<![^/])\*\*(?=[^/])", "**/*", pattern))


def _fits(name: str, pattern: str) -> bool:
    """As in Go, a backslash escapes, `[^` negates, and `[!` does not."""
    return fnmatch.fnmatchcase(name, _GO_ONLY.sub(_for_fnmatch, pattern))


def _for_fnmatch(match: re.Match[str]) -> str:
    if match["escaped"]:
        return glob.escape(match["escaped"])
    return f"[{match['set']}!]" if match["set"] else "[!"


def covers(pattern: Sequence[str], path: Sequence[str]) -> bool:
    """Whether a pattern matches the path or a folder above it."""
    reached = {0}
    for index, part in enumerate(pattern):
        if part == "**":
            # At the end it means what is inside, and elsewhere any number of folders.
            least = min(reached, default=len(path) + 1) + (index == len(pattern) - 1)
            reached = set(range(least, len(path) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(path) and _fits(path[at], part)}
    return bool(reached - {0})


class Ignored:
    def __init__(self, text: str) -> None:
        lines = (line.strip() for line in text.removeprefix("\ufeff").splitlines())
        self._rules = [
            (not line.startswith("!"), _rule(line.removeprefix("!").strip()))
            for line in lines
            if line and not line.startswith("#")
        ]

    def __contains__(self, path: Sequence[str]) -> bool:
        """The last rule that covers it decides."""
        return next((each for each, rule in reversed(self._rules) if covers(rule, path)), False)

    def may_keep(self, folder: Sequence[str]) -> bool:
        """Whether an exception could match below a folder. Others may not even be readable."""
        return any(
            "**" in rule[: len(folder) + 1] or all(map(_fits, folder, rule))
            for ignores, rule in self._rules
            if not ignores
        )


def entries(folder: Path, ignored: Ignored, above: tuple[str, ...] = ()) -> Entries:
    """Links are listed, and never followed."""
    for path in sorted(folder.iterdir()):
        parts = (*above, path.name)
        if not (left_out := parts in ignored):
            yield "/".join(parts), path
        if path.is_dir() and not path.is_symlink() and (not left_out or ignored.may_keep(parts)):
            yield from entries(path, ignored, parts)
