"""Keeps blocks of output on the sandbox's disk, from a thread, so that the loop never waits for it.

The files have no names. So no user can reach them, no copy of a folder takes them along, and a
cold boot frees them. One thread does all the work in order, so none is closed while it is read.
"""

import asyncio
import os
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from caisson_guest.model.output_blocks import Block

_MAX_SPARE = 8


class Spool:
    def __init__(self, folder: str, keep_free_bytes: int) -> None:
        self._folder = folder
        self._keep_free_bytes = keep_free_bytes
        self._thread = ThreadPoolExecutor(1)
        self._loop = asyncio.get_running_loop()
        # Written over, so that endless output does not wander across the host's sparse disk.
        self._spare: list[int] = []

    def save(self, blocks: Sequence[Block], done: Callable[[list[int]], None]) -> None:
        """`done` gets their files in order, and fewer if the disk takes no more."""
        spare, self._spare = self._spare[: len(blocks)], self._spare[len(blocks) :]
        saving = self._loop.run_in_executor(self._thread, self._write_all, blocks, spare)
        saving.add_done_callback(lambda _: done([] if saving.exception() else saving.result()))

    async def load(self, block: Block, offset: int, count: int) -> tuple[Sequence[int], bytes]:
        """Its switches, and its data from an offset. No data, if the file has been damaged."""
        assert block.file is not None
        where = (block.file, block.switch_bytes, offset - block.start, count)
        return await self._loop.run_in_executor(self._thread, _read, *where)

    def discard(self, file: int) -> None:
        if len(self._spare) < _MAX_SPARE:
            self._spare.append(file)
        else:
            self._thread.submit(os.close, file)

    def _write_all(self, blocks: Sequence[Block], spare: list[int]) -> list[int]:
        files = []
        with suppress(OSError):
            for block in blocks:
                if not spare:
                    disk = os.statvfs(self._folder)
                    if disk.f_bavail * disk.f_frsize < self._keep_free_bytes:
                        break
                    spare.append(os.open(self._folder, os.O_TMPFILE | os.O_RDWR, 0o600))
                if os.pwritev(spare[-1], [block.switches, block.data], 0) < block.size:
                    break
                os.ftruncate(spare[-1], block.size)
                files.append(spare.pop())
        for file in spare:
            os.close(file)
        return files


def _read(file: int, switch_bytes: int, position: int, count: int) -> tuple[Sequence[int], bytes]:
    try:
        switches = array("I", os.pread(file, switch_bytes, 0))
        return switches, os.pread(file, count, switch_bytes + position)
    except (OSError, ValueError):
        return (), b""
