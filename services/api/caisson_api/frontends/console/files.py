"""The console's files, read once. No request names a path on the disk."""

from pathlib import Path
from typing import NamedTuple

from caisson_api.frontends.console import headers

STATIC = Path(__file__).with_name("static")
_MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".mjs": "text/javascript",
    ".svg": "image/svg+xml",
}


class File(NamedTuple):
    content: bytes
    media_type: str
    headers: dict[str, str]


def read_files() -> dict[str, File]:
    """By path below /console/."""
    names = (path.relative_to(STATIC).as_posix() for path in STATIC.rglob("*") if path.is_file())
    files = {name: _read(name) for name in names}
    files[""] = files.pop("index.html")
    return files


def _read(name: str) -> File:
    content = (STATIC / name).read_bytes()
    media_type = _MEDIA_TYPES.get(Path(name).suffix, "text/plain")
    return File(content, media_type, headers.for_file(name, content))
