"""Reads a file."""

import os
from collections.abc import Iterator
from contextlib import suppress

from caisson_guest.services.files import entries

# Nearly all that a frame holds, and so little less than the window that two are under way at once.
CHUNK_BYTES = 496 * 1024


def read(path: str) -> Iterator[bytes]:
    # Checked before it is opened too, as merely opening some devices has an effect.
    entries.require_regular(path, os.stat(path))
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        entries.require_regular(path, os.fstat(descriptor))
        # Some files in /proc wait for more to come.
        with suppress(BlockingIOError):
            while data := os.read(descriptor, CHUNK_BYTES):
                yield data
    finally:
        os.close(descriptor)
