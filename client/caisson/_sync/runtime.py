"""All that differs between blocking code and asyncio, beside `caisson._async.runtime`."""

import _thread
import itertools
import os
import threading
import time
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Annotated, BinaryIO, ParamSpec, TypeAlias, TypeVar, cast

import httpx

P = ParamSpec("P")
T = TypeVar("T")

Outcome: TypeAlias = Annotated[T, "already there"]
Source: TypeAlias = str | bytes | BinaryIO | Iterable[bytes]

LATE_IMPORTS = ()

sleep = time.sleep


def blocking(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    return function(*args, **kwargs)


def connection_owner() -> Hashable:
    """Connections cannot be shared beyond this."""
    return os.getpid()


# Held here, so that the garbage collector never finalises them.
_unfinished: set[Iterator[bytes]] = set()


class _Body(httpx.SyncByteStream):
    def __init__(self, stream: httpx.SyncByteStream) -> None:
        self._stream = stream
        self._chunks = iter(stream)
        _unfinished.add(self._chunks)

    def __iter__(self) -> Iterator[bytes]:
        yield from iterate(self._chunks)
        _unfinished.discard(self._chunks)

    def close(self) -> None:
        if self._chunks not in _unfinished:
            self._stream.close()
        else:
            # Not `threading`, which takes locks too. It is refused while Python exits.
            with suppress(RuntimeError):
                _thread.start_new_thread(self._hang_up, ())

    def _hang_up(self) -> None:
        self._stream.close()
        _unfinished.discard(self._chunks)


def make_safe_to_abandon(response: httpx.Response) -> None:
    """Has a body that was not read to its end closed by another thread.

    The collector closes an abandoned generator at any moment, even while this thread holds the lock
    of the connection pool. Closing takes that lock, and would wait for ever.
    """
    response.stream = _Body(cast(httpx.SyncByteStream, response.stream))


def call_later(delay: float, action: Callable[[], None]) -> Callable[[], None]:
    """Returns what cancels the call."""
    timer = threading.Timer(delay, action)
    timer.daemon = True
    timer.start()
    return timer.cancel


def notify(callback: Callable[[T], object], value: T) -> None:
    callback(value)


def iterate(chunks: Iterable[bytes]) -> Generator[bytes, None, None]:
    # Not `yield from`, which would close the caller's iterator along with this one.
    for chunk in chunks:  # noqa: UP028
        yield chunk


@contextmanager
def concurrently(work: Callable[[], None]) -> Generator[None, None, None]:
    """Runs `work`, which must not raise. It is not awaited: it may be reading a silent pipe."""
    threading.Thread(target=work, daemon=True).start()
    yield


@contextmanager
def repeating(step: Callable[[], bool], pauses: Sequence[float]) -> Generator[None, None, None]:
    """Runs `step` after each pause, of which the last repeats, while it is true."""
    ended = threading.Event()

    def repeat() -> None:
        for pause in itertools.chain(pauses, itertools.repeat(pauses[-1])):
            if ended.wait(pause) or not step():
                return

    with concurrently(repeat):
        try:
            yield
        finally:
            ended.set()
