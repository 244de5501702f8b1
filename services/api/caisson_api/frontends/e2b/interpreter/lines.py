"""A cell's events as the lines of JSON that E2B's SDKs read. No I/O."""

import json
from collections import defaultdict
from typing import Any

from caisson_proto.api.v1.code_pb2 import CodeResult, RunCodeResponse

MAX_RESULT_CHARACTERS = 16 << 20
# Parsing more than this would hold up the api for everyone.
_MAX_PARSED = 64 << 10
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


class LineEncoder:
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
        head = {"type": '"result"', "is_main_result": json.dumps(part.main)}
        return _object(head | _fields(forms)).encode() + b"\n"


def _object(members: dict[str, str]) -> str:
    return "{" + ", ".join(f"{json.dumps(name)}: {text}" for name, text in members.items()) + "}"


def _fields(forms: dict[str, str]) -> dict[str, str]:
    """Each field's value as JSON."""
    documents = {name: text for name, text in forms.items() if name.endswith("json")}
    document = _checked if sum(map(len, documents.values())) <= _MAX_PARSED else _unchecked
    fields, extra = {}, {}
    for media_type, text in forms.items():
        # E2B shows a string without its quotes.
        is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
        if media_type == "text/plain" and is_quoted:
            text = text[1:-1]
        value = document(text) if media_type in documents else json.dumps(text)
        if name := _TEXTS.get(media_type) or _DOCUMENTS.get(media_type):
            fields[name] = value
        else:
            extra[media_type] = value
    return fields | {"extra": _object(extra)}


def _checked(text: str) -> str:
    try:
        document = json.loads(text, parse_constant=lambda _: None)
        # In a list or two, as its line will hold it.
        return json.dumps([[document]], allow_nan=False)[2:-2]
    except (ValueError, RecursionError):
        return "null"


def _unchecked(text: str) -> str:
    """It cannot leave its line, so a guest can spoil only its own result."""
    return text if text.isascii() and text.isprintable() and text.strip() else "null"
