"""Collects a store of so many chunks, and prints the process's peak memory.

python -m tests.vmm.store.gc.sweep_memory own|shared CHUNKS FOLDER
"""

import hashlib
import os
import resource
import shutil
import sys
import time
from pathlib import Path

from caisson_vmm.store.buckets.folder import FolderBucket
from caisson_vmm.store.cache import ChunkCache
from caisson_vmm.store.chunks import chunk_key
from caisson_vmm.store.gc.marks import last_report
from caisson_vmm.store.manifests import encode_pin
from caisson_vmm.store.shared import SharedObjects
from tests.support.keys import FixedKeys
from tests.support.stored import GRACE, KEY, local_store

PER_OBJECT = 100


def fill(root, chunks):
    """Each chunk is one byte, and a link, so that a large store takes little disk."""
    for name in ("objects", *(f"chunks/{number:02x}" for number in range(256))):
        (root / name).mkdir(parents=True)
    for first in range(0, chunks, PER_OBJECT):
        numbers = range(first, first + PER_OBJECT)
        names = [KEY.id + hashlib.sha256(b"%d" % number).digest() for number in numbers]
        (root / f"objects/o{first}").write_bytes(encode_pin(names))
        (root / chunk_key(names[0])).write_bytes(b"x")
        for name in names[1:]:
            os.link(root / chunk_key(names[0]), f"{root}/{chunk_key(name)}")


def main(kind, chunks, folder):
    fill(folder / "v1", chunks)
    if kind == "own":
        store = local_store(folder)
    else:
        cache = ChunkCache(folder / "cache", 0)
        store = SharedObjects(FolderBucket(folder / "v1"), FixedKeys(), cache, GRACE)
    started = time.monotonic()
    store.collect_garbage(())
    seconds, peak = time.monotonic() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert last_report(store.bucket).stored_bytes[KEY.owner.hex()] == chunks
    shutil.rmtree(folder)
    print(f"{peak >> 10} MiB, {seconds:.1f} s")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
