"""Reads and writes of a drive that a pager of its own serves, beside those of a plain file."""

import asyncio
import os
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median
from typing import cast

from caisson_bench.harness.figures import Figure
from caisson_lib.base.home import Home
from caisson_lib.settings import Settings, parse_settings
from caisson_vmm.serving.open import open_serving
from caisson_vmm.store.keys import Keys
from caisson_vmm.store.open import open_objects

_FILE_BYTES, _SECONDS = 64 << 20, 0.5
_CALLS: dict[str, Callable[[int, list[bytearray], int], int]] = {
    "reads": os.preadv,
    "writes": os.pwritev,
}
_Rates = Mapping[tuple[str, int, str], list[float]]


def _rate(path: Path, kind: str, size: int) -> float:
    """In MB/s, of one call at a time."""
    buffers, done, chance = [bytearray(size)], 0, random.Random(size)
    with open(path, "r+b", 0) as file:
        began = time.perf_counter()
        while (taken := time.perf_counter() - began) < _SECONDS:
            done += _CALLS[kind](file.fileno(), buffers, chance.randrange(0, _FILE_BYTES, size))
    return done / taken / 1e6


def _sample(folder: Path, samples: int) -> _Rates:
    found = defaultdict(list)
    for _ in range(samples):
        for kind, size in ((kind, size) for size in (4 << 10, 512 << 10) for kind in _CALLS):
            for name in ("served", "plain"):
                found[kind, size, name].append(_rate(folder / name, kind, size))
    return found


async def _served_and_sampled(settings: Settings, samples: int) -> _Rates:
    (folder := settings.home.state("vmm") / "bases" / "bench").mkdir(parents=True)
    (folder / "plain").write_bytes(os.urandom(_FILE_BYTES))
    # Nothing is stored, so no key is asked for.
    objects = open_objects(settings, cast(Keys, None))
    async with open_serving(settings, objects, lambda: None) as serving:
        serving.pager.may_stop = True
        await serving.files.copy_drive(folder / "plain", folder / "served")
        return await asyncio.to_thread(_sample, folder, samples)


def measure(samples: int) -> list[Figure]:
    with tempfile.TemporaryDirectory(prefix="caisson-bench-", dir="/var/tmp") as folder:
        # Like the plain file's, its writes then stay in the page cache.
        settings = parse_settings(Home(Path(folder)), "vmm.disk_dirty_mib = 0", {})
        found = asyncio.run(_served_and_sampled(settings, samples))
    return [
        Figure(
            f"served {kind} of {size >> 10} KiB",
            median(rates),
            "MB/s",
            "a plain file",
            median(found[kind, size, "plain"]),
        )
        for (kind, size, name), rates in found.items()
        if name == "served"
    ]
