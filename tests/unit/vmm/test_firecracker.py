import asyncio
import mmap
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_proto.api.v1.sandbox_pb2 import Shape
from caisson_vmm.drivers.driver import DriverError
from caisson_vmm.drivers.firecracker import Firecracker
from caisson_vmm.drivers.firecracker_api import request
from caisson_vmm.drivers.live_memory import Region, correct, pieces
from caisson_vmm.jail import Jail

PAGE = mmap.PAGESIZE


@given(st.sets(st.integers(0, 99)), st.integers(1, 99), st.integers(1, 30))
def test_pieces_cover_the_ranges_at_their_addresses(edges, split, step):
    ranges = list(zip(sorted(edges)[::2], sorted(edges)[1::2], strict=False))
    regions = [Region(0, split, 5000), Region(split, 100, 1000)]
    found = [
        (offset, piece.address + offset - piece.start)
        for piece in pieces(ranges, regions, step)
        for offset in range(piece.start, piece.end)
    ]
    offsets = [offset for start, end in ranges for offset in range(start, end)]
    assert found == [(at, 5000 + at if at < split else 1000 + at - split) for at in offsets]


def test_stale_pages_are_corrected_from_each_mapping(tmp_path):
    memory, changes = tmp_path / "memory", tmp_path / "changes"
    memory.write_bytes(b"b" * 4 * PAGE)
    changes.write_bytes(b"s" * 4 * PAGE)
    with open(memory, "rb") as file:
        low = mmap.mmap(file.fileno(), 2 * PAGE, access=mmap.ACCESS_COPY)
        with pytest.raises(DriverError, match="not mapped"):
            correct(changes, [], os.getpid(), memory)
        high = mmap.mmap(file.fileno(), 2 * PAGE, access=mmap.ACCESS_COPY, offset=2 * PAGE)
    with low, high:
        low[PAGE:], high[:PAGE] = b"l" * PAGE, b"h" * PAGE
        correct(changes, [(PAGE, 3 * PAGE)], os.getpid(), memory)
    assert changes.read_bytes() == b"".join(letter * PAGE for letter in (b"s", b"l", b"h", b"s"))


async def ask(tmp_path, reply):
    async def answer(reader, writer):
        await reader.readuntil(b"}")
        writer.write(reply)
        writer.close()

    async with await asyncio.start_unix_server(answer, tmp_path / "api"):
        await request(tmp_path / "api", "PATCH", "/vm", {"state": "Paused"})


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (
            b"HTTP/1.1 400 \r\nContent-Length: 9\r\n\r\nno\x1b[2Jway",
            r"refused PATCH /vm: no\[2Jway",
        ),
        (b"HTTP/1.1 400 \r\nContent-Length: 9\r\n\r\nno", "cut short"),
        (b"HTTP/1.1 200 \r\nContent-Length: 99999\r\n\r\n" + bytes(99999), "too long"),
        (b"\0garbage", "did not answer"),
        (b"", "cut short"),
    ],
    ids=["refusal", "half", "flood", "garbage", "nothing"],
)
async def test_any_reply_but_success_is_a_driver_error(tmp_path, reply, cause):
    await ask(tmp_path, b"HTTP/1.1 204 \r\nConnection: keep-alive\r\n\r\n")
    with pytest.raises(DriverError, match=cause):
        await ask(tmp_path, reply)


@pytest.mark.parametrize(("keep_free", "failure"), [(1 << 60, "No space"), (0, "Firecracker")])
async def test_memory_is_not_dumped_without_room_for_it(tmp_path, keep_free, failure):
    """With room, the request is made, and finds no VM."""
    (tmp_path / "changes").touch()
    jail = Jail(tmp_path, 0, [], "")
    with pytest.raises((OSError, DriverError), match=failure):
        await Firecracker(None).save(jail, Shape(memory_mib=128), keep_free)
