"""What `up` and `down` share: their lock, the ready mark, and how they report."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from caisson_lib.base.home import Home


def say(text: str) -> None:
    """On stderr, since the stdout of `caisson run` is its command's alone."""
    click.echo(text, err=True)


def ready_mark(home: Home) -> Path:
    """Exists from the end of a start until the stop."""
    return home.runtime / "ready"


@contextmanager
def start_stop_lock(home: Home) -> Iterator[None]:
    """One start or stop at a time."""
    lock = os.open(home.path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say("Waiting for another `caisson up` or `caisson down` to finish.")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
    finally:
        os.close(lock)
