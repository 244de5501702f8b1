import ctypes
import mmap
import os
import random

import pytest

from caisson_lib.base.libc import libc
from caisson_vmm.drivers.base import DriverError
from caisson_vmm.drivers.private_pages import changed_pages, record_regions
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


@pytest.mark.parametrize("released", [range(8, 24), range(PAGES)], ids=["part", "all"])
def test_pages_are_found_under_anonymous_memory_once_the_regions_are_recorded(tmp_path, released):
    path, fixed = tmp_path / "memory", 0x10
    path.write_bytes(b"b" * PAGES * PAGE)
    with mapped(path, 0, PAGES) as memory:
        record_regions(os.getpid(), path)
        memory[9 * PAGE] = 1
        # As Firecracker's balloon does.
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory)) + released.start * PAGE
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | fixed
        libc.mmap(ctypes.c_void_p(start), len(released) * PAGE, 3, flags, -1, ctypes.c_long(0))
        for page in (10, 30):
            memory[page * PAGE : (page + 1) * PAGE] = bytes([page]) * PAGE
        changes = Delta(PAGES * PAGE, changed_pages(os.getpid(), path), path).read(0)
        assert changes[1:] == (1 << 10 | 1 << 30, bytes([10]) * PAGE + bytes([30]) * PAGE)
        (tmp_path / "regions").unlink()
        with pytest.raises(DriverError, match="not mapped"):
            changed_pages(os.getpid(), path)
