"""Files that have no name until they are whole, so that a failure leaves nothing behind."""

import os
from contextlib import suppress
from typing import BinaryIO

from caisson_guest.services.files import holders
from caisson_guest.system import linux

PASSING_PREFIX = ".caisson-upload-"


def beside(path: str) -> BinaryIO:
    return open(os.open(os.path.dirname(path), os.O_TMPFILE | os.O_RDWR, 0o600), "r+b")


def anywhere(path: str) -> BinaryIO:
    """For a file that the user may write, whatever its folder allows."""
    with linux.thread_capabilities(linux.CAP_DAC_OVERRIDE):
        with suppress(OSError):
            return beside(path)
        return beside("/")


def passing_name(path: str) -> str:
    """A name beside the path, which watches do not report."""
    return os.path.join(os.path.dirname(path), PASSING_PREFIX + os.urandom(8).hex())


def add_name(draft: BinaryIO, path: str) -> None:
    """Refuses a path that is taken."""
    source = f"self/fd/{draft.fileno()}"
    os.link(source, path, src_dir_fd=holders.proc(), follow_symlinks=True)


def take_name(draft: BinaryIO, path: str) -> None:
    try:
        add_name(draft, path)
    except FileExistsError:
        # A link cannot replace a file, and a rename can.
        passing = passing_name(path)
        add_name(draft, passing)
        try:
            os.rename(passing, path)
        except OSError:
            os.unlink(passing)
            raise
