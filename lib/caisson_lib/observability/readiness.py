"""Whether this service can do its work now, as `GET /ready` tells a probe."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from caisson_lib.observability.metrics import READY

_conditions: list[Callable[[], bool]] = []


@contextmanager
def ready_while(condition: Callable[[], bool]) -> Iterator[None]:
    _conditions.append(condition)
    try:
        yield
    finally:
        _conditions.remove(condition)


def is_ready() -> bool:
    has_started = any(sample.value for family in READY.collect() for sample in family.samples)
    return has_started and all(condition() for condition in _conditions)
