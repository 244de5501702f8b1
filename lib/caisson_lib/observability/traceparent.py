"""The W3C `traceparent` header, which carries a trace from one service to the next."""

import re
from typing import NamedTuple

HEADER = "traceparent"
_PARENT = re.compile(r"([0-9a-f]{2})-([0-9a-f]{32})-([0-9a-f]{16})-([0-9a-f]{2})(-.*)?")


class SpanContext(NamedTuple):
    trace_id: str
    span_id: str
    sampled: bool

    @property
    def header(self) -> str:
        return f"00-{self.trace_id}-{self.span_id}-{'01' if self.sampled else '00'}"


def parse_parent(header: str) -> SpanContext | None:
    """Reads a W3C `traceparent`. A bad one counts as none."""
    if not (found := _PARENT.fullmatch(header)):
        return None
    version, trace_id, span_id, flags, more = found.groups()
    if version == "ff" or (version == "00" and more):
        return None
    if not (trace_id.strip("0") and span_id.strip("0")):
        return None
    return SpanContext(trace_id, span_id, bool(int(flags, 16) & 1))
