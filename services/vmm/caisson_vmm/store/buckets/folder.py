"""A bucket that is a folder on this host."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from caisson_lib.base.files import sync_path, write_atomically
from caisson_vmm.store.buckets.base import Bucket, Entry


def _make_durably(folder: Path) -> None:
    if not folder.is_dir():
        _make_durably(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_path(folder.parent)


class FolderBucket(Bucket):
    def __init__(self, root: Path) -> None:
        self.root = root

    def put(self, key: str, data: bytes) -> None:
        path = self.root / key
        _make_durably(path.parent)
        write_atomically(path, data)

    def get(self, key: str) -> bytes | None:
        try:
            return (self.root / key).read_bytes()
        except FileNotFoundError:
            return None

    def stat(self, key: str) -> Entry | None:
        try:
            status = (self.root / key).stat()
        except FileNotFoundError:
            return None
        return Entry(key, status.st_size, status.st_mtime)

    def delete_all(self, keys: Sequence[str]) -> None:
        for key in keys:
            (self.root / key).unlink(missing_ok=True)

    def list(self, folder: str, unfinished: bool = False) -> Iterator[Entry]:
        folder = folder.rstrip("/")
        with suppress(FileNotFoundError), os.scandir(self.root / folder) as found:
            for each in found:
                key = f"{folder}/{each.name}"
                if each.is_dir():
                    yield from self.list(key, unfinished)
                # A name with a dot first is a write that has not finished.
                elif (unfinished or not each.name.startswith(".")) and (entry := self.stat(key)):
                    yield entry
