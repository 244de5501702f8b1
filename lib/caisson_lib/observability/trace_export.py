"""Sends spans to a collector by OTLP, in batches, from a thread that no call waits for."""

import random
import socket
import threading
from collections.abc import Mapping

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from caisson_lib.observability.traceparent import SpanContext

_LAST_EXPORT_SECONDS = 2


class Exporter:
    def __init__(self, endpoint: str, ratio: float, attributes: Mapping[str, str]) -> None:
        self._ratio = ratio
        resource = Resource.create({"host.name": socket.gethostname(), **attributes})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
        self._tracer = self._provider.get_tracer("caisson")

    def samples(self) -> bool:
        return random.random() < self._ratio

    def start(
        self, name: str, parent: SpanContext | None, serves: bool
    ) -> tuple[trace.Span, SpanContext]:
        context = Context()
        if parent:
            ids = int(parent.trace_id, 16), int(parent.span_id, 16)
            flags = trace.TraceFlags(trace.TraceFlags.SAMPLED)
            above = trace.NonRecordingSpan(trace.SpanContext(*ids, serves, flags))
            context = trace.set_span_in_context(above, context)
        kind = trace.SpanKind.SERVER if serves else trace.SpanKind.INTERNAL
        span = self._tracer.start_span(name, context, kind)
        own = span.get_span_context()
        return span, SpanContext(f"{own.trace_id:032x}", f"{own.span_id:016x}", span.is_recording())

    @staticmethod
    def mark_failed(span: trace.Span, outcome: str) -> None:
        span.set_status(trace.StatusCode.ERROR, outcome)

    def close(self) -> None:
        """Sends what is left, but lets no absent collector hold up a stop."""
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(_LAST_EXPORT_SECONDS)
