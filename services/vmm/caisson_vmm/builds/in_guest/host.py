"""Asks the host for things, with a line of JSON on stdout. One answer comes at a time."""

import json
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import StepError, frames

_lock = threading.Lock()


def tell(ask: str, **fields: object) -> None:
    sys.stdout.buffer.write(frames.header(ask=ask, **fields))
    sys.stdout.buffer.flush()


@contextmanager
def answer(ask: str, **fields: object) -> Iterator[tuple[dict[str, Any], Iterator[bytes]]]:
    with _lock:
        tell(ask, **fields)
        header, body = json.loads(sys.stdin.buffer.readline()), frames.chunks(sys.stdin.buffer)
        try:
            if "error" in header:
                raise StepError(header["error"])
            yield header, body
        finally:
            deque(body, 0)


def call(ask: str, **fields: object) -> tuple[dict[str, Any], bytes]:
    with answer(ask, **fields) as (header, body):
        return header, b"".join(body)
