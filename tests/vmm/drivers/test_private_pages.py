import mmap
import os
import random

import pytest

from caisson_vmm.drivers.base import DriverError
from caisson_vmm.drivers.private_pages import changed_pages
from caisson_vmm.model.pages import PAGE
from caisson_vmm.store.delta import Delta

PAGES = 64


def mapped(path, first, count):
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), count * PAGE, access=mmap.ACCESS_COPY, offset=first * PAGE)


@pytest.mark.parametrize("seed", range(20))
def test_written_pages_are_found_in_every_region_even_if_they_are_zeros(tmp_path, seed):
    chance, path = random.Random(seed), tmp_path / "memory"
    path.write_bytes(b"b" * PAGES * PAGE)
    split = chance.randrange(1, PAGES)
    written = {page: bytes([chance.randrange(2)]) * PAGE for page in chance.sample(range(PAGES), 9)}
    with mapped(path, 0, split) as low, mapped(path, split, PAGES - split) as high:
        assert set(low[:] + high[:]) == set(b"b")
        for page, content in written.items():
            region, at = (low, page) if page < split else (high, page - split)
            region[at * PAGE : (at + 1) * PAGE] = content
        patches = changed_pages(os.getpid(), path)
        _, bits, joined = Delta(PAGES * PAGE, patches, path).read(0)
    assert bits == sum(patch.pages.get(0, 0) for patch in patches)
    assert bits == sum(1 << page for page in written)
    assert joined == b"".join(written[page] for page in sorted(written))


def test_memory_that_is_mapped_only_in_part_is_refused(tmp_path):
    path = tmp_path / "memory"
    path.write_bytes(bytes(4 * PAGE))
    with mapped(path, 0, 2), pytest.raises(DriverError, match="not mapped"):
        changed_pages(os.getpid(), path)
