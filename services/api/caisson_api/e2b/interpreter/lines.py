"""A cell's events as the lines of JSON that E2B's SDKs read. No I/O."""

import json
from collections import defaultdict
from typing import Any

from caisson_proto.api.v1.code_pb2 import CodeResult, RunCodeResponse

MAX_RESULT_CHARACTERS = 16 << 20
# Counted for each piece, so that empty ones are bounded too.
_OVERHEAD = 64
_TEXTS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/javascript": "javascript",
}
_DOCUMENTS = {
    "application/json": "json",
    "application/vnd.caisson.table+json": "data",
    "application/vnd.caisson.chart+json": "chart",
}


def line(kind: str, **fields: Any) -> bytes:
    return json.dumps({"type": kind, **fields}).encode() + b"\n"


class Lines:
    def __init__(self) -> None:
        self._pieces: dict[str, list[str]] = defaultdict(list)
        self._size = 0

    def of(self, event: RunCodeResponse, now_ns: int) -> bytes:
        """Empty while a result is incomplete."""
        match event.WhichOneof("event"):
            case "started":
                return line("number_of_executions", execution_count=event.started)
            case "stdout" | "stderr" as name:
                return line(name, text=getattr(event, name), timestamp=now_ns)
            case "error":
                error = event.error
                return line("error", name=error.name, value=error.value, traceback=error.traceback)
        return self._join(event.result)

    def _join(self, part: CodeResult) -> bytes:
        for media_type, text in part.data.items():
            self._size += len(media_type) + len(text) + _OVERHEAD
            if self._size <= MAX_RESULT_CHARACTERS:
                self._pieces[media_type].append(text)
        if part.continued:
            return b""
        forms = {media_type: "".join(pieces) for media_type, pieces in self._pieces.items()}
        if self._size > MAX_RESULT_CHARACTERS:
            forms = {"text/plain": "The result is over 16 MiB. Write it to a file instead."}
        self._pieces.clear()
        self._size = 0
        return line("result", is_main_result=part.main, **_fields(forms))


def _fields(forms: dict[str, str]) -> dict[str, Any]:
    fields: dict[str, Any] = {"extra": {}}
    for media_type, text in forms.items():
        value = _document(text) if media_type.endswith("json") else text
        if name := _TEXTS.get(media_type) or _DOCUMENTS.get(media_type):
            fields[name] = value
        else:
            fields["extra"][media_type] = value
    # E2B shows a string without its quotes.
    text = fields.get("text", "")
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        fields["text"] = text[1:-1]
    return fields


def _document(text: str) -> Any:
    try:
        document = json.loads(text, parse_constant=lambda _: None)
        # In a list or two, as its line will hold it.
        json.dumps([[document]], allow_nan=False)
    except (ValueError, RecursionError):
        return None
    return document
