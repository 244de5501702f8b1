"""PyPI's documents. Each file has a date of its own, as a wheel can be added to an old release."""

import re
from collections.abc import Iterator
from contextlib import suppress
from html import escape
from typing import Any
from urllib.parse import unquote

from packaging.utils import canonicalize_name, canonicalize_version
from packaging.version import Version

from caisson_netgw.policy.releases.times import entry, parse_time
from caisson_netgw.protocols.json_reader import JsonReader, array_of, compact, object_of
from caisson_netgw.protocols.syntax import BadMessage

SIMPLE_JSON = b"application/vnd.pypi.simple.v1+json"
LATEST_JSON = b"application/vnd.pypi.simple.latest+json"
_MAX_FILES = 500_000
_MAX_GUESSES = 3
_PROJECT = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,255}")
_BEFORE_VERSION = re.compile(r"-(?=v?[0-9])")
_EXTENSION = re.compile(r"(\.(linux|macosx|win)[^.]*.*|\.tar\.[a-zZ0-9]+|\.[a-z]+)\Z")
_VERSION = re.compile(r"[A-Za-z0-9][A-Za-z0-9._+!-]{0,255}")

_Members = Iterator[tuple[str, str | Iterator[str] | None]]


def projects_of(path: str) -> list[str]:
    """Those that a file may belong to, the likeliest first: `a-2-1.0.tar.gz` could be `a`'s."""
    filename = path.rpartition("/")[2]
    names = [filename[: dash.start()] for dash in _BEFORE_VERSION.finditer(filename)]
    if filename.endswith(".whl"):
        names = [filename.partition("-")[0]]
    return [canonicalize_name(n) for n in reversed(names[:_MAX_GUESSES]) if _PROJECT.fullmatch(n)]


def _file(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadMessage("lists a file that is not a JSON object")
    return value


def _released(file: dict[str, Any]) -> float:
    return parse_time(file.get("upload-time") or file.get("upload_time_iso_8601"))


class SimpleIndex:
    """A project's page in the simple API, from its JSON form. Run `scan` first."""

    def __init__(self, project: str, last: int) -> None:
        self._project = project
        self._last = last
        # Versions, as the names of the files that are shown give them.
        self.shown: set[str] = set()
        # For `ReleaseTimes`, of hidden files too.
        self.entries = bytearray()

    def scan(self, reader: JsonReader) -> Iterator[None]:
        for number, file in enumerate(self._files(reader)):
            if number > _MAX_FILES:
                raise BadMessage("lists too many files")
            if file:
                url = unquote(str(file.get("url")).partition("#")[0])
                self.entries += entry(url[url.find("/packages/") :], released := _released(file))
                if released <= self._last:
                    self.shown.add(self._version_of(str(file.get("filename"))[:512]))
            yield

    def _version_of(self, filename: str) -> str:
        rest = filename[len(self._project) + 1 :]
        return canonicalize_version(_EXTENSION.sub("", rest).partition("-")[0])

    def _files(self, reader: JsonReader) -> Iterator[dict[str, Any]]:
        for key in reader.members():
            if key == "files":
                yield from (_file(reader.value()) for _ in reader.elements())
            else:
                reader.value()
                yield {}

    def json(self, reader: JsonReader) -> Iterator[str]:
        return object_of(self._members(reader))

    def _members(self, reader: JsonReader) -> _Members:
        for key in reader.members():
            if key == "files":
                yield key, _shown_files(reader, self._last)
            elif key == "versions":
                versions = (str(reader.value())[:512] for _ in reader.elements())
                yield key, array_of(compact(v) if self._has(v) else None for v in versions)
            else:
                yield key, reader.text()

    def _has(self, version: str) -> bool:
        return canonicalize_version(version) in self.shown

    def html(self, reader: JsonReader) -> Iterator[str]:
        yield '<!DOCTYPE html>\n<html><head><meta name="pypi:repository-version" content="1.0">'
        yield f"<title>Links for {self._project}</title></head><body>\n"
        for file in self._files(reader):
            yield _link(file) if _released(file) <= self._last else ""
        yield "</body></html>\n"


def _hash(hashes: object) -> str:
    found = hashes.get("sha256") if isinstance(hashes, dict) else None
    return f"sha256={found}" if found else ""


def _link(file: dict[str, Any]) -> str:
    metadata, yanked = file.get("core-metadata"), file.get("yanked")
    attributes = {"href": f"{file.get('url')}#{_hash(file.get('hashes'))}".removesuffix("#")}
    if python := file.get("requires-python"):
        attributes["data-requires-python"] = str(python)
    if metadata:
        attributes["data-core-metadata"] = _hash(metadata) or "true"
    if yanked:
        attributes["data-yanked"] = yanked if isinstance(yanked, str) else ""
    written = " ".join(f'{name}="{escape(value)}"' for name, value in attributes.items())
    return f"<a {written}>{escape(str(file.get('filename')))}</a><br>\n"


def _shown_files(reader: JsonReader, last: int) -> Iterator[str]:
    files = (reader.value_and_text() for _ in reader.elements())
    return array_of(text if _released(_file(file)) <= last else None for file, text in files)


class JsonApi:
    """`/pypi/NAME/json` or `/pypi/NAME/VERSION/json`. Run `scan` first."""

    def __init__(self, last: int) -> None:
        self._last = last
        # The version that `info` and `urls` are of, and whether one of its files is shown.
        self.described = ""
        self.described_is_shown = False
        # The version that PyPI would have described, of those in `releases`.
        self.latest = ""

    def scan(self, reader: JsonReader) -> Iterator[None]:
        best = None
        for key in reader.members():
            if key == "releases":
                for version in reader.members():
                    if (shown := self._shown(reader.value())) and _VERSION.fullmatch(version):
                        rank = _rank(version, all(file.get("yanked") for file in shown))
                        best = max(best or rank, rank)
                    yield
            elif key == "urls":
                self.described_is_shown = bool(self._shown(reader.value()))
            elif isinstance(value := reader.value(), dict) and key == "info":
                self.described = str(value.get("version"))
            yield
        self.latest = best[-1] if best else ""

    def _shown(self, files: object) -> list[dict[str, Any]]:
        listed = map(_file, files if isinstance(files, list) else [])
        return [file for file in listed if _released(file) <= self._last]

    def document(self, release: JsonReader, project: JsonReader | None) -> Iterator[str]:
        """What `release` says of its version, with the list of releases from `project`."""
        return object_of(self._members(release, project))

    def _members(self, release: JsonReader, project: JsonReader | None) -> _Members:
        for key in release.members():
            if key == "releases":
                yield from release.left_out()
            else:
                yield key, _shown_files(release, self._last) if key == "urls" else release.text()
        if not project:
            return
        for key in project.members():
            if key == "releases":
                files = ((version, self._shown(project.value())) for version in project.members())
                yield key, object_of((v, compact(shown) if shown else None) for v, shown in files)
            else:
                project.value()
                yield key, None


def _rank(version: str, yanked: bool) -> tuple[bool, bool, Version, str]:
    with suppress(ValueError):
        parsed = Version(version)
        return not yanked, not parsed.is_prerelease, parsed, version
    return False, False, Version("0"), version
