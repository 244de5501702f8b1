"""A bucket's trash: chunks and images that looked like garbage, kept until that is certain.

    fossils/KEY.SECONDS.RANDOM

A reader also looks in the trash. A writer does not, and stores the key again. The scheme is like
Duplicacy's "two-step fossil collection", hence the prefix.
"""

import posixpath
import re
import secrets
from collections.abc import Iterator
from typing import NamedTuple

from caisson_vmm.store.buckets.base import Bucket

TRASH = "fossils"
_NAME = re.compile(rf"{TRASH}/((?:chunks|objects)/.+)\.([0-9]{{1,12}})\.[0-9a-f]{{16}}")


class TrashEntry(NamedTuple):
    key: str
    # The key that it had.
    original: str
    # By the store's clock. It is in the name, since not every service dates a copy anew.
    made: int

    @classmethod
    def new(cls, original: str, made: int) -> "TrashEntry":
        """Unique, so that no collection deletes an entry that another counts on."""
        return cls(f"{TRASH}/{original}.{made}.{secrets.token_hex(8)}", original, made)

    @classmethod
    def parse(cls, key: str) -> "TrashEntry | None":
        name = _NAME.fullmatch(key)
        return cls(key, name[1], int(name[2])) if name else None


def list_trash(bucket: Bucket, folder: str) -> Iterator[tuple[TrashEntry, int]]:
    """Each with its size."""
    for entry in bucket.list(f"{TRASH}/{folder}"):
        if item := TrashEntry.parse(entry.key):
            yield item, entry.size


def fetch(bucket: Bucket, key: str) -> bytes | None:
    """What is stored under a key, or in the trash for it."""
    # Twice, because a collection may restore it between two looks.
    for _ in range(2):
        if (data := bucket.get(key)) is not None:
            return data
        for item, _ in list_trash(bucket, posixpath.dirname(key)):
            if item.original == key and (data := bucket.get(item.key)) is not None:
                return data
    return None
