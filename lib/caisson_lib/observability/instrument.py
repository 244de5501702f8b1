"""Gives a call, or a step of one, its span and its place in the metrics.

    with Step("launch", machine.id):
        await machine.launch()

Every name becomes a label, so it must come from the code and never from a request. Never yield
from a generator inside either block.
"""

import time
from collections.abc import Mapping
from functools import cache
from typing import Any, Self

from prometheus_client import Counter, Gauge, Histogram

from caisson_lib.base.errors import CaissonError
from caisson_lib.observability.traceparent import HEADER, parse_parent
from caisson_lib.observability.tracing import Span, annotate, current_span_context
from caisson_proto.api.v1.error_pb2 import ErrorReason

# For calls between services. The api's own protocols are the public ones.
INTERNAL = "internal"
OK, ABANDONED = "ok", "abandoned"
_OUTCOMES = {
    number: name.removeprefix("ERROR_REASON_").lower() for name, number in ErrorReason.items()
}
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)

_CALLS = Counter("caisson_calls", "Calls that have ended.", ["protocol", "method", "outcome"])
_CALL_SECONDS = Histogram(
    "caisson_call_seconds",
    "From the start of a call to its end, which for a stream is its whole life.",
    ["protocol", "method"],
    buckets=_SECONDS,
)
_OPEN_CALLS = Gauge("caisson_open_calls", "Calls under way, streams among them.")
_STEPS = Counter("caisson_steps", "Steps of work that have ended.", ["step", "outcome"])
_STEP_SECONDS = Histogram(
    "caisson_step_seconds", "How long steps took.", ["step"], buckets=_SECONDS
)


def outcome_of(error: BaseException) -> str:
    if isinstance(error, CaissonError):
        return _OUTCOMES.get(error.reason, "unspecified")
    return "internal" if isinstance(error, Exception) else ABANDONED


@cache
def _series(metric: Counter | Histogram, *labels: str) -> Any:
    """Saves the lock and the checks that `labels` spends on every call."""
    return metric.labels(*labels)


class _Timed:
    _span: Span
    # Set it for a failure that the block handles. One that leaves the block is seen anyway.
    outcome = OK

    def __enter__(self) -> Self:
        self._started = time.perf_counter()
        self._begin()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and self.outcome == OK:
            self.outcome = outcome_of(error)
        self._span.end(self.outcome, failed=self.outcome not in (OK, ABANDONED))
        self._count(time.perf_counter() - self._started)

    def _begin(self) -> None:
        raise NotImplementedError

    def _count(self, seconds: float) -> None:
        raise NotImplementedError


class ServedCall(_Timed):
    """`name` is `package.Service/Method`, of which the label keeps the method, or else a route."""

    def __init__(self, protocol: str, name: str, headers: Mapping[str, Any]) -> None:
        self._protocol = protocol
        self._name = name
        self._parent = parse_parent(headers.get(HEADER, ""))

    def _begin(self) -> None:
        self._span = Span(self._name, self._parent, True, may_begin=self._protocol != INTERNAL)
        annotate("protocol", self._protocol)
        _OPEN_CALLS.inc()

    def _count(self, seconds: float) -> None:
        _OPEN_CALLS.dec()
        name = self._name
        method = (
            name.rpartition("/")[2] if name.startswith("caisson.") else name.removeprefix("e2b ")
        )
        _series(_CALLS, self._protocol, method, self.outcome).inc()
        _series(_CALL_SECONDS, self._protocol, method).observe(seconds)


class Step(_Timed):
    """Work worth timing by itself. Outside any call, it begins a trace."""

    def __init__(self, name: str, sandbox_id: str) -> None:
        self._name = str(name)
        self._sandbox_id = sandbox_id

    def _begin(self) -> None:
        self._span = Span(self._name, current_span_context(), False, may_begin=True)
        annotate("sandbox_id", self._sandbox_id)

    def _count(self, seconds: float) -> None:
        _series(_STEPS, self._name, self.outcome).inc()
        _series(_STEP_SECONDS, self._name).observe(seconds)


def expect_steps(*names: str) -> None:
    """Starts their series at zero, since Prometheus sees no increase in a series' first value."""
    for name in names:
        _series(_STEPS, name, OK)
        _series(_STEP_SECONDS, name)
