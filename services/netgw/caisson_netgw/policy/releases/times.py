"""When each file was released, as far as the indexes that one sandbox has read say."""

import math
import struct
from datetime import UTC, datetime
from hashlib import blake2b

# Of a release with no date, which every cutoff hides.
UNKNOWN = math.inf
# Room for 170,000 files. What is forgotten is looked up again.
_MAX_BYTES = 4 * 1024 * 1024
_MAX_PACKAGES = 8192
_TIME = struct.Struct("d")


def parse_time(text: object) -> float:
    """In whole seconds since the epoch."""
    try:
        moment = datetime.fromisoformat(text) if isinstance(text, str) else None
    except ValueError:
        return UNKNOWN
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() // 1 if moment else UNKNOWN


def _digest(path: str) -> bytes:
    return blake2b(path.encode(errors="replace"), digest_size=16).digest()


def entry(path: str, released: float) -> bytes:
    """A fraction of the size that the path and a dictionary's slot would have."""
    return _digest(path) + _TIME.pack(released)


class ReleaseTimes:
    """Of one registry. Neither PyPI nor npm lets a file's name be used again."""

    def __init__(self) -> None:
        self._packages: dict[str, bytes] = {}
        self._size = 0

    def remember(self, package: str, entries: bytes) -> None:
        self._size += len(entries) - len(self._packages.pop(package, b""))
        while self._packages and (self._size > _MAX_BYTES or len(self._packages) >= _MAX_PACKAGES):
            self._size -= len(self._packages.pop(next(iter(self._packages))))
        self._packages[package] = entries

    def of(self, path: str) -> float | None:
        """It searches every package, as an old file on PyPI need not be named after its own."""
        digest = _digest(path)
        for entries in reversed(self._packages.values()):
            if (at := entries.find(digest)) >= 0:
                return float(_TIME.unpack_from(entries, at + len(digest))[0])
        return None
