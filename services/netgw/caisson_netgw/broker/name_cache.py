"""Remembers, for each scope, the names behind fake IPs that only a wildcard allowed.

It serves a guest that keeps such an address across a restart, a suspend or a fork, and then speaks
neither TLS nor HTTP to it. Losing the file costs such a guest one reset, so it is a cache.
"""

import asyncio
import logging
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ipaddress import IPv4Address
from pathlib import Path

log = logging.getLogger(__name__)

_KEPT = 100_000
_MAX_UNWRITTEN = 4096


class NameCache:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "names-v1.sqlite"
        self._thread = ThreadPoolExecutor(1, "names")
        self._connection: sqlite3.Connection | None = None
        self._unwritten: list[tuple[str, int, str]] = []

    def remember(self, scope: str, address: IPv4Address, name: str) -> None:
        if len(self._unwritten) < _MAX_UNWRITTEN:
            self._unwritten.append((scope, int(address), name))
            if len(self._unwritten) == 1:
                self._thread.submit(self._write)

    async def recall(self, scope: str, address: IPv4Address) -> str | None:
        """Gives nothing if two names share the address, since either could be the wrong one."""
        return await asyncio.wrap_future(self._thread.submit(self._read, scope, int(address)))

    def close(self) -> None:
        self._thread.shutdown()
        if self._connection:
            self._connection.close()

    def _write(self) -> None:
        while self._unwritten:
            rows = self._unwritten[:]
            try:
                with self._open() as connection:
                    connection.executemany("INSERT OR REPLACE INTO names VALUES (?, ?, ?)", rows)
                    connection.execute(
                        "DELETE FROM names WHERE rowid <= (SELECT max(rowid) FROM names) - ?",
                        (_KEPT,),
                    )
            except (sqlite3.Error, OSError) as error:
                self._discard(error)
            del self._unwritten[: len(rows)]

    def _read(self, scope: str, address: int) -> str | None:
        query = "SELECT name FROM names WHERE scope = ? AND address = ? LIMIT 2"
        try:
            rows = self._open().execute(query, (scope, address)).fetchall()
        except (sqlite3.Error, OSError) as error:
            self._discard(error)
            return None
        return str(rows[0][0]) if len(rows) == 1 else None

    def _open(self) -> sqlite3.Connection:
        if not self._connection:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._connection = sqlite3.connect(self._path, check_same_thread=False)
            self._connection.executescript(
                "PRAGMA synchronous = OFF;"
                "CREATE TABLE IF NOT EXISTS names "
                "(scope TEXT, address INTEGER, name TEXT, UNIQUE (scope, address, name))"
            )
        return self._connection

    def _discard(self, error: Exception) -> None:
        log.warning("resetting the name cache", extra={"error": str(error)})
        if self._connection:
            self._connection.close()
            self._connection = None
        with suppress(OSError):
            self._path.unlink()
