"""Fossils: chunks and images that looked like garbage, set aside until that is certain.

    fossils/KEY.SECONDS.RANDOM

A reader takes a fossil for the real thing. A writer does not, and stores the key again.
"""

import posixpath
import re
import secrets
from typing import NamedTuple

from caisson_vmm.store.buckets.base import Bucket

FOSSILS = "fossils"
_NAME = re.compile(rf"{FOSSILS}/((?:chunks|objects)/.+)\.([0-9]{{1,12}})\.[0-9a-f]{{16}}")


class Fossil(NamedTuple):
    key: str
    # The key that it had.
    of: str
    # By the store's clock. It is in the name, since not every service dates a copy anew.
    made: int

    @classmethod
    def new(cls, of: str, made: int) -> "Fossil":
        """No two sweeps make the same fossil, so neither removes one that the other counts on."""
        return cls(f"{FOSSILS}/{of}.{made}.{secrets.token_hex(8)}", of, made)

    @classmethod
    def parse(cls, key: str) -> "Fossil | None":
        name = _NAME.fullmatch(key)
        return cls(key, name[1], int(name[2])) if name else None


def fossils_in(bucket: Bucket, folder: str) -> list[Fossil]:
    found = (Fossil.parse(entry.key) for entry in bucket.list(f"{FOSSILS}/{folder}"))
    return [fossil for fossil in found if fossil]


def fetch(bucket: Bucket, key: str) -> bytes | None:
    """What is stored under a key, or under a fossil of it."""
    # Twice, because a sweep may put a fossil back between two looks.
    for _ in range(2):
        if (data := bucket.get(key)) is not None:
            return data
        for fossil in fossils_in(bucket, posixpath.dirname(key)):
            if fossil.of == key and (data := bucket.get(fossil.key)) is not None:
                return data
    return None
