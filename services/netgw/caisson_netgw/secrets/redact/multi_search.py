"""Tells whether any of many strings occurs, in one pass however many they are."""

from collections.abc import Collection
from functools import cached_property

import hyperscan

# Hyperscan refuses far longer ones, and Python's own search skips ahead by a string's length.
MAX_COMPILED = 4096


class MultiSearch:
    def __init__(self, strings: Collection[bytes]) -> None:
        """None may be empty."""
        self._compiled = [each for each in strings if _compiles(each)]
        self._others = [each for each in strings if not _compiles(each)]

    def found_in(self, data: bytes) -> bool:
        if self._compiled:
            try:
                self._database.scan(data, _stop)
            except hyperscan.ScanTerminated:
                return True
        return any(map(data.__contains__, self._others)) if self._others else False

    @cached_property
    def _database(self) -> hyperscan.Database:
        """Made late, since many sandboxes never hear from a bound host."""
        database = hyperscan.Database()
        database.compile(self._compiled, literal=True)
        return database


def _compiles(string: bytes) -> bool:
    # The binding ends a string at its first NUL.
    return len(string) <= MAX_COMPILED and b"\0" not in string


def _stop(*_: object) -> bool:
    return True
