"""Files that have no name until they are whole, so that a failure leaves nothing behind."""

import os
from contextlib import suppress
from typing import BinaryIO

from caisson_guest.system import linux

TEMP_PREFIX = ".caisson-upload-"


def beside(path: str) -> BinaryIO:
    return open(os.open(os.path.dirname(path), os.O_TMPFILE | os.O_RDWR, 0o600), "r+b")


def anywhere(path: str) -> BinaryIO:
    """For a file that the user may write, whatever its folder allows."""
    with linux.thread_capabilities(linux.CAP_DAC_OVERRIDE):
        with suppress(OSError):
            return beside(path)
        return beside("/")


def temp_name(path: str) -> str:
    """A name beside the path, which watches do not report."""
    return os.path.join(os.path.dirname(path), TEMP_PREFIX + os.urandom(8).hex())


def add_name(file: BinaryIO, path: str) -> None:
    """Refuses a path that is taken."""
    source = f"self/fd/{file.fileno()}"
    os.link(source, path, src_dir_fd=linux.proc(), follow_symlinks=True)


def take_name(file: BinaryIO, path: str) -> None:
    try:
        add_name(file, path)
    except FileExistsError:
        # A link cannot replace a file, and a rename can.
        temp = temp_name(path)
        add_name(file, temp)
        try:
            os.rename(temp, path)
        except OSError:
            os.unlink(temp)
            raise
