"""Turns a kernel's messages into the events of RunCodeResponse, each small enough for a frame."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

Event = dict[str, Any]

# Up to 4 bytes each in a frame, and 12 in a line of JSON.
PIECE_CHARACTERS = 60_000
# Becomes application/json, whose own formatter cannot give text.
VALUE = "application/vnd.caisson.value+json"
_OWN_TYPES = "application/vnd.caisson."
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def events_of(kind: str, content: Mapping[str, Any]) -> Iterator[Event]:
    if kind == "execute_input":
        yield {"started": content["execution_count"]}
    elif kind == "stream":
        name = "stderr" if content["name"] == "stderr" else "stdout"
        yield from ({name: piece} for piece in _pieces(content["text"]))
    elif kind in ("execute_result", "display_data", "update_display_data"):
        yield from _result(content["data"], main=kind == "execute_result")
    elif kind == "error":
        traceback = _COLOUR.sub("", "\n".join(content["traceback"] or ()))
        yield error(content["ename"], content["evalue"], traceback)


def error(name: str, value: str, traceback: str = "", timed_out: bool = False) -> Event:
    fields = {
        "name": _valid(name[:200]),
        "value": _valid(value[: PIECE_CHARACTERS // 2]),
        "traceback": _valid(traceback[-PIECE_CHARACTERS // 2 :]),
    }
    return {"error": {**fields, "timed_out": timed_out}}


def _result(bundle: Mapping[str, Any], main: bool) -> Iterator[Event]:
    texts = {}
    for media_type, value in bundle.items():
        is_document = media_type.endswith("json") and not media_type.startswith(_OWN_TYPES)
        is_text = isinstance(value, str) and not is_document
        texts[_valid(media_type[:200])] = value if is_text else json.dumps(value)
    if VALUE in texts:
        texts.setdefault("application/json", texts.pop(VALUE))
    parts = [{name: piece} for name, text in texts.items() for piece in _pieces(text) or [""]]
    if sum(len(name) + len(text) for name, text in texts.items()) <= PIECE_CHARACTERS:
        parts = [{name: _valid(text) for name, text in texts.items()}]
    for number, data in enumerate(parts, 1):
        yield {"result": {"data": data, "main": main, "continued": number < len(parts)}}


def _pieces(text: str) -> list[str]:
    return [
        _valid(text[at : at + PIECE_CHARACTERS]) for at in range(0, len(text), PIECE_CHARACTERS)
    ]


def _valid(text: str) -> str:
    """Python's text may hold lone surrogates, and protobuf's may not."""
    return text.encode(errors="replace").decode()
