"""Trace ids for every call, and OpenTelemetry spans for those that are exported.

Ids always exist, for the logs. Only a span that will be exported reaches the OpenTelemetry SDK,
which is not even imported without an endpoint. A span takes no exception and no message, and of a
caller's headers only the ids: any of them could hold a secret.
"""

import random
from contextvars import ContextVar
from typing import TYPE_CHECKING

from caisson_lib.observability.traceparent import SpanContext

if TYPE_CHECKING:
    from opentelemetry.trace import Span as Recording

    from caisson_lib.observability.trace_export import Exporter

_current: ContextVar["Span | None"] = ContextVar("span", default=None)
_exporter: "Exporter | None" = None


def export_with(exporter: "Exporter | None") -> None:
    global _exporter
    _exporter = exporter


class Span:
    """The current span, from when it is made until `end`. Use it through `instrument.py`.

    With no parent, it has a new trace, which is exported only if `may_begin`. That keeps out the
    services' polling of each other.
    """

    __slots__ = ("_outer", "context", "recording")

    def __init__(
        self, name: str, parent: SpanContext | None, serves: bool, may_begin: bool
    ) -> None:
        self.recording: Recording | None = None
        if _exporter and (parent.sampled if parent else may_begin and _exporter.samples()):
            self.recording, self.context = _exporter.start(name, parent, serves)
        elif parent:
            # So that a service which exports nothing leaves no hole in the others' tree.
            self.context = parent
        else:
            ids = f"{random.getrandbits(192):048x}"
            self.context = SpanContext(ids[:32], ids[32:], False)
        self._outer = _current.get()
        _current.set(self)

    def end(self, outcome: str, failed: bool) -> None:
        _current.set(self._outer)
        if self.recording:
            self.recording.set_attribute("caisson.outcome", outcome)
            if failed and _exporter:
                _exporter.mark_failed(self.recording, outcome)
            self.recording.end()


def current_span_context() -> SpanContext | None:
    span = _current.get()
    return span.context if span else None


def current_trace_id() -> str:
    span = _current.get()
    return span.context.trace_id if span else ""


def annotate(name: str, value: str | int | bool) -> None:
    """Adds `caisson.NAME` to the current span. Never pass what a user or a guest wrote."""
    if (span := _current.get()) and span.recording and span.recording.is_recording():
        span.recording.set_attribute(f"caisson.{name}", value)
