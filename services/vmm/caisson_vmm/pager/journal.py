"""Reads the kernel's requests into memory that outlives this process.

The kernel gives out a request once, and waits for its answer for as long as the connection lasts.
So each thread reads into a slot of a shared file, and a new pager first answers what is there.
"""

import errno
import mmap
import os
import threading
from collections.abc import Callable
from contextlib import suppress

from caisson_vmm.pager.libfuse import address_of

# A pager inherits the journal from the release before it, so its layout must stay as it is.
MAX_REQUEST_BYTES = 512 << 10
MAX_SLOTS = 8192
_SLOT_BYTES = MAX_REQUEST_BYTES + 2 * mmap.PAGESIZE
# A slot begins with a flag, and its request with a length, which is zero in a free slot.
_APPLIED = 0
_REQUEST = 8
_LENGTH = slice(_REQUEST, _REQUEST + 4)
# It keeps the connection's first request for good, since libfuse must see that before any other.
_INIT_SLOT = 0
_MAX_IDLE_THREADS = 8


class Journal:
    def __init__(self, device: int, memory: int) -> None:
        self._device, self._memory = device, memory
        os.ftruncate(memory, MAX_SLOTS * _SLOT_BYTES)
        self._map = mmap.mmap(memory, 0)
        self._view = memoryview(self._map)
        self._lock = threading.Lock()
        self._free: list[int] = []
        self._idle = 0
        self._current = threading.local()
        self._process: Callable[[memoryview], None]
        self.disconnected = threading.Event()

    def start(self, process: Callable[[memoryview], None]) -> None:
        self._process = process
        first = self._slot(_INIT_SLOT)
        if not self._is_taken(_INIT_SLOT) and not self._read(first):
            return
        self._answer(first)
        others = range(MAX_SLOTS - 1, _INIT_SLOT, -1)
        taken = set(filter(self._is_taken, others))
        self._free = [number for number in others if number not in taken]
        for number in taken:
            threading.Thread(target=self._work, args=[number, True], daemon=True).start()
        self._add_thread()

    def apply_once(self, change: Callable[[], None]) -> None:
        """A write that was answered must not be repeated: a newer one may have followed it."""
        slot: memoryview = self._current.slot
        if not slot[_APPLIED]:
            change()
            slot[_APPLIED] = 1

    def payload(self, address: int, size: int) -> memoryview:
        """The part of the current request that libfuse points to."""
        slot: memoryview = self._current.slot
        start = address - address_of(slot)
        return slot[start : start + size]

    def _slot(self, number: int) -> memoryview:
        return self._view[number * _SLOT_BYTES : (number + 1) * _SLOT_BYTES]

    def _is_taken(self, number: int) -> bool:
        return any(os.pread(self._memory, 4, number * _SLOT_BYTES + _REQUEST))

    def _add_thread(self) -> None:
        with self._lock:
            if self._idle or not self._free:
                return
            self._idle += 1
            number = self._free.pop()
        try:
            threading.Thread(target=self._work, args=[number, False], daemon=True).start()
        except RuntimeError:  # There are too many, so requests wait for one of those.
            with self._lock:
                self._idle -= 1
                self._free.append(number)

    def _work(self, number: int, inherited: bool) -> None:
        slot = self._slot(number)
        if inherited:
            self._answer(slot)
            slot[_LENGTH] = bytes(4)
        else:
            # A kill during a page fault would have the kernel fail the request that it was copying.
            slot[:] = bytes(_SLOT_BYTES)
            self._serve(slot)
        self._map.madvise(mmap.MADV_REMOVE, number * _SLOT_BYTES, _SLOT_BYTES)
        with self._lock:
            self._free.append(number)
        self._add_thread()

    def _serve(self, slot: memoryview) -> None:
        while self._read(slot):
            with self._lock:
                self._idle -= 1
            # This request may wait for the store, which must hold up no other.
            self._add_thread()
            self._answer(slot)
            slot[_LENGTH] = bytes(4)
            slot[_APPLIED] = 0
            with self._lock:
                if self._idle >= _MAX_IDLE_THREADS:
                    return
                self._idle += 1

    def _read(self, slot: memoryview) -> bool:
        try:
            while True:
                with suppress(FileNotFoundError):  # The request was withdrawn.
                    return bool(os.readv(self._device, [slot[_REQUEST:]]))
        except OSError as error:
            self.disconnected.set()
            if error.errno not in (errno.ENODEV, errno.ECONNABORTED):
                raise
            return False

    def _answer(self, slot: memoryview) -> None:
        self._current.slot = slot
        self._process(slot[_REQUEST : _REQUEST + int.from_bytes(slot[_LENGTH], "little")])
