"""Runs in a guest, and makes the writes of a ledger's entries: on disks, in tmpfs and in its heap.

It reads an entry from one pipe, and answers on another with the digest of each place.
"""

import hashlib
import os

SIZE = 3 << 20
FILES = ("/home/user/ledger", "/data/ledger", "/dev/shm/ledger")
ASK, ANSWER = "/dev/shm/ask", "/dev/shm/answer"


def writes(entry, place):
    """Offsets and bytes, which span pages and chunks. Some are zeros, which a store leaves out."""
    for number in range(4):
        stream = hashlib.shake_128(f"{entry} {place} {number}".encode())
        dice = int.from_bytes(stream.digest(16), "big")
        dice, length = divmod(dice, 40_000)
        dice, offset = divmod(dice, SIZE - length)
        yield offset, stream.digest(length) if dice % 4 else bytes(length)


def apply(entry, place, contents):
    for offset, data in writes(entry, place):
        contents[offset : offset + len(data)] = data


def digest(contents):
    return hashlib.md5(contents).hexdigest()


def read_past_the_cache(file):
    """The cache is restored with the memory, and would hide a wrong disk."""
    os.fsync(file)
    os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
    return os.pread(file, SIZE, 0)


def main():
    heap, files = bytearray(SIZE), [os.open(path, os.O_RDWR | os.O_CREAT) for path in FILES]
    for file in files:
        os.ftruncate(file, SIZE)
    while True:
        with open(ASK) as ask:
            entry = ask.read().strip()
        if entry:
            apply(entry, len(files), heap)
            for place, file in enumerate(files):
                for offset, data in writes(entry, place):
                    os.pwrite(file, data, offset)
                os.fsync(file)
        found = () if entry else (*map(read_past_the_cache, files), heap)
        with open(ANSWER, "w") as answer:
            print(*map(digest, found), file=answer)


if __name__ == "__main__":
    main()
