"""Passes the signals that this process gets to the command in the sandbox."""

import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from caisson._signal_wakeup import prompt_handlers
from caisson.errors import CaissonError

# These have the same numbers on Linux, macOS and, where it has them, Windows.
_NAMES = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM")
_INSISTENT_COUNT = 3
_INSISTENT_SECONDS = 3


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


def in_background(action: Callable[[], object]) -> None:
    """For a signal handler, which may have interrupted the holder of the connections' lock."""

    def quietly() -> None:
        with suppress(CaissonError):
            action()

    threading.Thread(target=quietly, daemon=True).start()


class Signals:
    """At first a signal raises `Interrupted`. From `hold` on, only three in quick succession do."""

    def __init__(self) -> None:
        self._deliver: Callable[[int], object] | None = None
        self._held: list[int] = []
        self._times: deque[float] = deque(maxlen=_INSISTENT_COUNT)

    @contextmanager
    def handled(self) -> Iterator[None]:
        numbers = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
        # One that is ignored, as under nohup, stays so.
        previous = {
            number: signal.signal(number, self._handle)
            for number in numbers
            if signal.getsignal(number) != signal.SIG_IGN
        }
        try:
            with prompt_handlers():
                yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def hold(self) -> None:
        """Keeps signals for a command that is starting, or from cutting a clean-up short."""
        self._deliver = self._held.append

    def forward(self, send: Callable[[int], object]) -> None:
        self._deliver = lambda number: in_background(lambda: send(number))
        while self._held:
            self._deliver(self._held.pop(0))

    def _handle(self, number: int, _: FrameType | None) -> None:
        self._times.append(now := time.monotonic())
        insistent = (
            len(self._times) == _INSISTENT_COUNT and now - self._times[0] < _INSISTENT_SECONDS
        )
        if self._deliver is None or insistent:
            self._times.clear()
            self.hold()
            raise Interrupted(number)
        self._deliver(number)
