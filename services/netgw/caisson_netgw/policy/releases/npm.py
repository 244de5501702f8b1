"""npm's documents, all made from a package's full one, since only that has dates."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from caisson_lib.policy.cutoffs import format_time
from caisson_netgw.policy.releases.times import UNKNOWN, entry, parse_time
from caisson_netgw.protocols.json_reader import JsonReader, compact, object_of
from caisson_netgw.protocols.syntax import BadMessage

ABBREVIATED = b"application/vnd.npm.install-v1+json"
_MAX_VERSIONS = 200_000
_MAX_NAME = 256
_SEMVER = re.compile(r"v?([0-9]{1,18})\.([0-9]{1,18})\.([0-9]{1,18})(?:-?([^+]+))?(\+.*)?")
_INSTALL_SCRIPTS = ("preinstall", "install", "postinstall")
_ABBREVIATED_KEYS = frozenset(
    {
        *("name", "version", "deprecated", "dist", "bin", "directories", "funding"),
        *("dependencies", "optionalDependencies", "devDependencies", "acceptDependencies"),
        *("bundleDependencies", "bundledDependencies", "peerDependencies", "peerDependenciesMeta"),
        *("engines", "cpu", "os", "libc", "_hasShrinkwrap", "hasInstallScript"),
    }
)

# The three numbers, whether it is no prerelease, and a prerelease's identifiers.
_Precedence = tuple[tuple[int, ...], bool, list[tuple[bool, int, str]]]


def _precedence(version: str) -> _Precedence:
    if not (match := _SEMVER.fullmatch(version)):
        return (), False, []
    words = match[4].split(".") if match[4] else []
    identifiers = [(False, int(w), "") if w.isdecimal() else (True, 0, w) for w in words]
    return tuple(map(int, match.group(1, 2, 3))), not words, identifiers


def _table(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


class NpmPackage:
    """`last` is the last second whose releases are shown. Run `scan` first."""

    def __init__(self, name: str, last: int) -> None:
        self._name = name
        self._last = last
        self.shown: set[str] = set()
        self.tags: dict[str, str] = {}
        # For `ReleaseTimes`, of hidden files too.
        self.entries = bytearray()
        self._modified = 0

    def scan(self, reader: JsonReader) -> Iterator[None]:
        times: dict[str, float] = {}
        releases: dict[str, tuple[str, bool]] = {}
        tags = {}
        for key in reader.members():
            if key == "dist-tags":
                tags = _table(reader.value())
            elif key in ("time", "versions"):
                for version in reader.members():
                    value = reader.value()
                    if len(times) + len(releases) > 2 * _MAX_VERSIONS or len(version) > _MAX_NAME:
                        raise BadMessage("lists too many versions, or one that is too long")
                    if key == "time":
                        times[version] = parse_time(value)
                    else:
                        release = _table(value)
                        file = self._file_of(version, release)
                        releases[version] = file, bool(release.get("deprecated"))
                    yield
            else:
                reader.value()
            yield
        ceiling = _precedence(str(tags.get("latest"))[:_MAX_NAME])
        best = None
        for version, (file, deprecated) in releases.items():
            released = times.get(version, UNKNOWN)
            if file:
                self.entries += entry(file, released)
            if released <= self._last:
                self.shown.add(version)
                self._modified = max(self._modified, int(released))
                # The registry keeps no history of tags. This one was most likely `latest`.
                rank = _precedence(version)
                candidate = rank[1], rank <= ceiling, not deprecated, rank, version
                best = max(best or candidate, candidate)
            yield
        self.tags = {tag: v for tag, v in tags.items() if isinstance(v, str) and v in self.shown}
        if best:
            self.tags.setdefault("latest", best[-1])

    def _file_of(self, version: str, release: dict[str, Any]) -> str:
        """The URL may be the publisher's, and must not date another package's or version's file."""
        url = str(_table(release.get("dist")).get("tarball"))[:1024]
        path = "/" + "".join(unquote(url).split("/", 3)[3:])
        folder = f"/{self._name}/-/"
        named = path.removeprefix(f"{folder}{self._name.rpartition('/')[2]}-").removesuffix(".tgz")
        is_others = _SEMVER.fullmatch(named) and _precedence(named) != _precedence(version)
        return path if path.startswith(folder) and not is_others else ""

    def document(self, reader: JsonReader, *, abbreviated: bool) -> Iterator[str]:
        return object_of(self._members(reader, abbreviated))

    def version(self, reader: JsonReader, wanted: str) -> Iterator[str]:
        for key in reader.members():
            if key not in ("versions", "time"):
                reader.value()
                yield ""
                continue
            for version in reader.members():
                text = reader.text()
                if (key, version) == ("versions", wanted):
                    yield text
                    return
                yield ""

    def _members(
        self, reader: JsonReader, abbreviated: bool
    ) -> Iterator[tuple[str, str | Iterator[str] | None]]:
        modified = compact(format_time(self._modified))
        yield "dist-tags", compact(self.tags)
        if abbreviated:
            yield "modified", modified
        for key in reader.members():
            if key == "versions":
                yield key, object_of(self._versions(reader, abbreviated))
            elif key == "time" and abbreviated:
                yield from reader.left_out()
            elif key == "time":
                yield key, object_of(self._times(reader, modified))
            else:
                text = reader.text()
                kept = key == "name" if abbreviated else key not in ("dist-tags", "_attachments")
                yield key, text if kept else None

    def _versions(self, reader: JsonReader, abbreviated: bool) -> Iterator[tuple[str, str | None]]:
        for version in reader.members():
            release, text = reader.value_and_text()
            if version not in self.shown:
                yield version, None
            else:
                yield version, compact(_abbreviate(_table(release))) if abbreviated else text

    def _times(self, reader: JsonReader, modified: str) -> Iterator[tuple[str, str | None]]:
        yield "modified", modified
        for key in reader.members():
            text = reader.text()
            yield key, text if key == "created" or key in self.shown else None


def _abbreviate(release: dict[str, Any]) -> dict[str, Any]:
    short = {key: value for key, value in release.items() if key in _ABBREVIATED_KEYS}
    if any(map(_table(release.get("scripts")).get, _INSTALL_SCRIPTS)):
        short["hasInstallScript"] = True
    return short
