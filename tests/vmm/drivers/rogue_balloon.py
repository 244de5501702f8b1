"""Runs as root in a guest: takes the balloon over, and gives the host pages that are in use.

They are those of a program that came with the base, and every other page of a buffer. It prints
how many of the buffer's pages then differ.
"""

import ctypes
import mmap
import os
import re
import struct
import sys
from pathlib import Path

PAGE, BUFFER_PAGES, BATCH = 4096, 2048, 256


def frames_of(memory):
    with open("/proc/self/pagemap", "rb", 0) as pagemap:
        pagemap.seek(ctypes.addressof(ctypes.c_char.from_buffer(memory)) // PAGE * 8)
        entries = memoryview(pagemap.read(len(memory) // PAGE * 8)).cast("Q")
    return [entry & (1 << 55) - 1 for entry in entries]


def allocate(pages):
    memory = mmap.mmap(-1, pages * PAGE, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
    return memory, frames_of(memory)


def take_registers():
    (device,) = Path("/sys/bus/virtio/drivers/virtio_balloon").glob("virtio*")
    name = device.resolve().parent.name
    address = int(re.search(rf"(\w+)-\w+ : {name}", Path("/proc/iomem").read_text())[1], 16)
    Path("/sys/bus/platform/drivers/virtio-mmio/unbind").write_text(name)
    page = mmap.mmap(os.open("/dev/mem", os.O_RDWR | os.O_SYNC), PAGE, offset=address & -PAGE)
    return memoryview(page)[address % PAGE :].cast("I")


def main():
    registers = take_registers()

    def write(*pairs):
        for offset, value in pairs:
            registers[offset // 4] = value

    # Virtio over MMIO: reset, take only VERSION_1, and give both queues rings of one entry.
    rings, frames = allocate(3)
    write((0x70, 0), (0x70, 1), (0x70, 3), (0x24, 1), (0x20, 1), (0x70, 11))
    for queue in (0, 1):
        ring = frames[queue] * PAGE
        write((0x30, queue), (0x38, 1), (0x80, ring), (0x90, ring + 64), (0xA0, ring + 128))
        write((0x44, 1))
    write((0x70, 15))

    buffer, own = allocate(BUFFER_PAGES)
    buffer[:] = content = os.urandom(PAGE) * BUFFER_PAGES
    program = mmap.mmap(os.open(sys.argv[1], os.O_RDONLY), 0, access=mmap.ACCESS_COPY)
    assert program[:].startswith(b"\x7fELF")
    given = own[::2] + frames_of(program)
    for number, start in enumerate(range(0, len(given), BATCH), 1):
        batch = given[start : start + BATCH]
        struct.pack_into(f"{len(batch)}I", rings, 2 * PAGE, *batch)
        struct.pack_into("QIHH", rings, 0, frames[2] * PAGE, 4 * len(batch), 0, 0)
        struct.pack_into("HH", rings, 64, 1, number)
        write((0x50, 0))
        while struct.unpack_from("H", rings, 130)[0] != number:
            pass
    print(sum(buffer[at : at + PAGE] != content[:PAGE] for at in range(0, len(content), PAGE)))
    write((0x70, 0))


if __name__ == "__main__":
    main()
