"""All that differs between blocking code and asyncio, beside `caisson._async.runtime`."""

import os
import threading
import time
from collections.abc import Callable, Generator, Hashable, Iterable
from contextlib import contextmanager
from typing import Annotated, BinaryIO, ParamSpec, TypeAlias, TypeVar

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
def alongside(work: Callable[[], None]) -> Generator[None, None, None]:
    """Runs `work`, which must not raise. It is not awaited: it may be reading a silent pipe."""
    threading.Thread(target=work, daemon=True).start()
    yield
