"""Finds out whether anything would be left with the old file, were another to take its name."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress

from caisson_guest.system import linux

# A program that merely reads the file through is done by then.
_MOMENT_SECONDS = 0.05
_ESCAPED_IN_MOUNTINFO = re.compile(r"[ \t\n\\]")


def is_in_use(path: str, inode: int) -> bool:
    """Whether a command keeps the file open, watches it, or has it mounted. `path` has no links."""
    with linux.thread_capabilities(linux.CAP_DAC_READ_SEARCH | linux.CAP_SYS_PTRACE):
        if not (uses := set(_uses(path, inode))):
            return False
        time.sleep(_MOMENT_SECONDS)
        return not uses.isdisjoint(_uses(path, inode))


def _uses(path: str, inode: int) -> Iterator[str]:
    agent = str(os.getpid())
    kernel_threads = _read("2/task/2/children").split()
    pids = {name for name in _list(".") if name.isdigit()}.difference(kernel_threads)
    # A mount's source is given from the root of its file system, so only the name is compared.
    name = _ESCAPED_IN_MOUNTINFO.sub(lambda found: f"\\{ord(found[0]):03o}", os.path.basename(path))
    for namespace, pid in {_link(f"{pid}/ns/mnt"): pid for pid in pids}.items():
        if f"/{name} " in _read(f"{pid}/mountinfo"):
            yield namespace
    for pid in pids - {agent}:
        for number in _list(f"{pid}/fd"):
            target = _link(f"{pid}/fd/{number}")
            if target == path or (
                target == "anon_inode:inotify"
                and f" ino:{inode:x} " in _read(f"{pid}/fdinfo/{number}")
            ):
                yield f"{pid}/fd/{number}"


# Any process may end at any moment, so each of these gives nothing if it fails.


def _list(folder: str) -> list[str]:
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY, dir_fd=linux.proc())
        try:
            return os.listdir(descriptor)
        finally:
            os.close(descriptor)
    return []


def _link(path: str) -> str:
    with suppress(OSError):
        return os.readlink(path, dir_fd=linux.proc())
    return ""


def _read(path: str) -> str:
    with suppress(OSError), open(os.open(path, os.O_RDONLY, dir_fd=linux.proc()), "rb", 0) as file:
        return os.fsdecode(file.readall())
    return ""
