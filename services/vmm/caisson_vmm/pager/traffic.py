"""Counts a drive's requests for the vmm, which divides a VM's limit among its drives by them."""

import os
import struct
from contextlib import suppress
from pathlib import Path


class Traffic:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._bytes = self._requests = self._published = 0

    def count(self, length: int) -> None:
        self._bytes += length
        self._requests += 1

    def publish(self) -> None:
        if self._requests != self._published:
            self._published = self._requests
            # It is only a hint. It is written in place, so that a reader never finds it empty.
            with suppress(OSError), open(self._path, "wb", 0, opener=_without_truncating) as file:
                file.write(struct.pack("<QQ", self._bytes, self._requests))


def _without_truncating(path: str, flags: int) -> int:
    return os.open(path, flags & ~os.O_TRUNC, 0o600)
