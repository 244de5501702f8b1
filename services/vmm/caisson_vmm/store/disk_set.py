"""A set of strings that takes a fixed amount of memory, for work on a whole store."""

import errno
import os
import sqlite3
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Self, TypeVar

T = TypeVar("T")

CACHE_KIB = 8192
_PAGE = 1000


def batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


class DiskSet:
    """Safe in any thread. It writes only what outgrows its cache, to a file that has no name."""

    def __init__(self, folder: Path) -> None:
        self._lock = threading.Lock()
        with tempfile.NamedTemporaryFile(dir=folder) as file:
            self._database = sqlite3.connect(file.name, check_same_thread=False)
        # The transaction never ends, so a small set needs no room on a disk that is full.
        with self._locked() as database:
            database.executescript(
                f"""PRAGMA journal_mode = OFF; PRAGMA cache_size = -{CACHE_KIB};
                BEGIN; CREATE TABLE items (item BLOB PRIMARY KEY) WITHOUT ROWID"""
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._locked() as database:
            database.close()

    def update(self, items: Iterable[str]) -> None:
        for batch in batches(zip(map(os.fsencode, items)), _PAGE):
            with self._locked() as database:
                database.executemany("INSERT OR IGNORE INTO items VALUES (?)", batch)

    def __contains__(self, item: str) -> bool:
        with self._locked() as database:
            query = "SELECT 1 FROM items WHERE item = ?"
            return database.execute(query, [os.fsencode(item)]).fetchone() is not None

    def __len__(self) -> int:
        with self._locked() as database:
            return int(database.execute("SELECT count(*) FROM items").fetchone()[0])

    def __iter__(self) -> Iterator[str]:
        """In order."""
        query, after = f"SELECT item FROM items WHERE item >= ? ORDER BY item LIMIT {_PAGE}", b""
        while True:
            with self._locked() as database:
                rows = database.execute(query, [after]).fetchall()
            if not rows:
                return
            yield from (os.fsdecode(row[0]) for row in rows)
            after = rows[-1][0] + b"\0"

    @contextmanager
    def _locked(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock:
                yield self._database
        except sqlite3.OperationalError as error:
            full = error.sqlite_errorcode == sqlite3.SQLITE_FULL
            raise OSError(errno.ENOSPC if full else errno.EIO, str(error)) from None
