"""The folder that COPY reads from, less what its .dockerignore names."""

import fnmatch
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from caisson._transfer.links import refuse_marked
from caisson.errors import InvalidArgumentError

# Each file's name in an upload, and where it is.
Entries = list[tuple[str, Path]]


def _parts(pattern: str) -> list[str]:
    return [part for part in posixpath.normpath(pattern).split("/") if part not in ("", ".")]


def _rule(pattern: str) -> list[str]:
    """In a rule `**` spans folders even with more after it, as in `**.key`."""
    return _parts(re.sub(r"(?<![^/])\*\*(?=[^/])", "**/*", pattern))


def _fits(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(name, pattern.replace("[^", "[!"))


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
        self.has_exceptions = not all(ignores for ignores, _ in self._rules)

    def __contains__(self, path: Sequence[str]) -> bool:
        """The last rule that covers it decides."""
        return next((each for each, rule in reversed(self._rules) if covers(rule, path)), False)


class BuildContext:
    def __init__(self, root: Path) -> None:
        refuse_marked(root / ".dockerignore")
        self._root = root.resolve()
        rules = self._root / ".dockerignore"
        self._ignored = Ignored(rules.read_text("utf-8", "replace") if rules.is_file() else "")

    def select(self, patterns: Sequence[str]) -> tuple[Entries, str]:
        """What a COPY of these sources lays down, and its name if that is one file."""
        entries: Entries = []
        matches = [match for pattern in patterns for match in self._matches(pattern)]
        for name, path in matches:
            entries += self._below(path, "") if path.is_dir() else [(name, path)]
        lone = len(matches) == 1 and not matches[0][1].is_dir()
        return entries, matches[0][0] if lone else ""

    def _matches(self, pattern: str) -> Entries:
        paths = [self._root]
        for part in _parts(pattern):
            inside = (each for path in paths if path.is_dir() for each in sorted(path.iterdir()))
            paths = [each for each in inside if each.name == part or _fits(each.name, part)]
        # A link that a source names is followed, but never out of the folder or to what it ignores.
        found = [
            (path.name, real)
            for path in paths
            if (real := path.resolve()).is_relative_to(self._root) and real.exists()
            if not self._is_ignored(real) or (real.is_dir() and any(self._below(real, "")))
        ]
        if not found:
            raise InvalidArgumentError(
                f"{pattern!r} matches nothing in {self._root}. A source must be inside that "
                "folder, and not in its .dockerignore."
            )
        return found

    def _below(self, folder: Path, prefix: str) -> Iterator[tuple[str, Path]]:
        for path in sorted(folder.iterdir()):
            ignored = self._is_ignored(path)
            if not ignored:
                yield prefix + path.name, path
            descend = not ignored or self._ignored.has_exceptions
            if descend and path.is_dir() and not path.is_symlink():
                yield from self._below(path, f"{prefix}{path.name}/")

    def _is_ignored(self, path: Path) -> bool:
        return path.relative_to(self._root).parts in self._ignored
