"""Keeps a sandbox's placeholders out of a recording.

Where a host echoed a secret, the recording has a neutral placeholder, which no sandbox is given.
Each sandbox that replays it gets its own in that place.
"""

import hashlib
import re
from collections.abc import Mapping

from caisson_netgw.policy.secret import PLACEHOLDER, PLACEHOLDER_PREFIX, PLACEHOLDER_SIZE

_BEGUN = re.compile(PLACEHOLDER_PREFIX + rb"[0-9a-f]{0,31}\Z")


def neutral_for(placeholders: Mapping[str, bytes]) -> dict[bytes, bytes]:
    """Takes placeholders by their secrets' names."""
    return {
        placeholder: PLACEHOLDER_PREFIX + hashlib.sha256(name.encode()).hexdigest()[:32].encode()
        for name, placeholder in placeholders.items()
    }


class Swap:
    """Replaces placeholders in a stream, however it is split. Lengths stay the same."""

    def __init__(self, new_by_old: Mapping[bytes, bytes]) -> None:
        self._new_by_old = new_by_old
        self._held = b""

    def whole(self, data: bytes) -> bytes:
        return PLACEHOLDER.sub(lambda found: self._new_by_old.get(found[0], found[0]), data)

    def feed(self, data: bytes, *, last: bool = False) -> bytes:
        if not self._new_by_old:
            return data
        data = self._held + data
        end = len(data) if last else _undecided(data)
        self._held = data[end:]
        return self.whole(data[:end])


def _undecided(data: bytes) -> int:
    """Where a placeholder may have begun that has not ended."""
    if begun := _BEGUN.search(data, max(0, len(data) - PLACEHOLDER_SIZE)):
        return begun.start()
    ended = [*PLACEHOLDER.finditer(data, max(0, len(data) - 2 * PLACEHOLDER_SIZE))]
    first = max(ended[-1].end() if ended else 0, len(data) - len(PLACEHOLDER_PREFIX))
    return next(
        at for at in range(first, len(data) + 1) if PLACEHOLDER_PREFIX.startswith(data[at:])
    )
