"""This process's own terminal, while a command in a sandbox has the use of it."""

import errno
import os
import shutil
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any


def size() -> os.terminal_size:
    # Not shutil's first choice, COLUMNS and LINES, which do not follow a resized window.
    with suppress(OSError):
        if all(measured := os.get_terminal_size(0)):
            return measured
    return shutil.get_terminal_size()


if sys.platform == "win32":

    def in_foreground() -> bool:
        return True

    @contextmanager
    def raw_mode(on_resize: Callable[[], None]) -> Iterator[None]:
        """The console goes on sending whole lines."""
        yield

else:
    import termios
    import tty

    def in_foreground() -> bool:
        """False for a background job, which would be stopped if it read the terminal."""
        try:
            return os.tcgetpgrp(0) == os.getpgrp()
        except OSError:
            return True

    @contextmanager
    def raw_mode(on_resize: Callable[[], None]) -> Iterator[None]:
        """Passes every key through as it is typed, Ctrl-C included."""
        settings = termios.tcgetattr(0)
        previous = signal.signal(signal.SIGWINCH, lambda *_: on_resize())
        try:
            tty.setraw(0, termios.TCSADRAIN)
            yield
        finally:
            signal.signal(signal.SIGWINCH, previous)
            _restore(settings)

    def _restore(settings: list[Any]) -> None:
        try:
            termios.tcsetattr(0, termios.TCSADRAIN, settings)
        except termios.error as error:
            # Python repeats most calls that a signal interrupts, but not this one.
            if error.args[0] == errno.EINTR:
                _restore(settings)
