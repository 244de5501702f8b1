"""Structured logs: one JSON object a line on stderr. Pass fields with `extra={...}`."""

import json
import logging
from datetime import UTC, datetime

from prometheus_client import Counter

from caisson_lib.observability.tracing import current_span_context

_LINES = Counter("caisson_log_lines", "Warnings and errors that were logged.", ["level"])
_WARNINGS, _ERRORS = _LINES.labels("warning"), _LINES.labels("error")
_BUILT_IN = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}


class JsonFormatter(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._service,
            "logger": record.name,
            "message": record.getMessage(),
            **{key: value for key, value in vars(record).items() if key not in _BUILT_IN},
        }
        if span := current_span_context():
            line |= {"trace_id": span.trace_id, "span_id": span.span_id}
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def _count(record: logging.LogRecord) -> bool:
    if record.levelno >= logging.WARNING:
        (_ERRORS if record.levelno >= logging.ERROR else _WARNINGS).inc()
    return True


def configure_logs(service: str, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter(service))
    handler.addFilter(_count)
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    logging.captureWarnings(True)
