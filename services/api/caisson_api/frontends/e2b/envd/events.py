"""A process's events in E2B's form. No I/O."""

import base64
import codecs
import signal
from collections.abc import Iterator
from typing import Any

from caisson_proto.api.v1.process_pb2 import Exit, ProcessEvent

_UNFINISHED = b"\n[a filter of the output was still at work when the command ended]\n"
_OUT_OF_MEMORY = "a process was killed because the sandbox ran out of memory"


def whole_characters(data: bytes) -> tuple[bytes, bytes]:
    """Splits off the start of a UTF-8 character, if the data ends in one."""
    tail = data[-3:]
    _, decoded = codecs.utf_8_decode(tail, "replace", False)
    cut = len(data) - len(tail) + decoded
    return data[:cut], data[cut:]


def _data(channel: str, data: bytes) -> Iterator[dict[str, Any]]:
    if data:
        yield {"data": {channel: base64.b64encode(data).decode()}}


def _end(ended: Exit) -> dict[str, Any]:
    if ended.signal:
        name = signal.strsignal(ended.signal) if ended.signal < signal.NSIG else None
        code, status = -1, f"signal: {(name or str(ended.signal)).lower()}"
    else:
        code, status = ended.code, f"exit status {ended.code}"
    end = {"exitCode": code, "exited": not ended.signal, "status": status}
    if ended.out_of_memory:
        return {"end": end | {"error": f"{status}: {_OUT_OF_MEMORY}"}}
    return {"end": end | {"error": status} if code else end}


class Translator:
    """Some SDKs decode each event of stdout and stderr alone. A terminal's stay bytes."""

    def __init__(self, terminal: bool) -> None:
        self._terminal = terminal
        self._held = {"stdout": b"", "stderr": b""}

    def translate(self, event: ProcessEvent) -> Iterator[dict[str, Any]]:
        match event.WhichOneof("event"):
            case "started":
                yield {"start": {"pid": event.started}}
            case "stdout":
                yield from self._output("stdout", event.stdout)
            case "stderr":
                yield from self._output("stderr", event.stderr)
            case "skipped":
                note = f"\n[{event.skipped} bytes of output were cut from the log]\n"
                yield from self._output("stderr", note.encode())
            case "exited":
                if event.exited.output_unfinished:
                    yield from self._output("stderr", _UNFINISHED)
                for channel, rest in self._held.items():
                    yield from _data(channel, rest)
                # Adapters show a model only the output and the code, which may be zero.
                if event.exited.out_of_memory:
                    note = f"\n[{_OUT_OF_MEMORY}]\n"
                    yield from _data("pty" if self._terminal else "stderr", note.encode())
                yield _end(event.exited)

    def _output(self, channel: str, data: bytes) -> Iterator[dict[str, Any]]:
        if self._terminal:
            return _data("pty", data)
        whole, self._held[channel] = whole_characters(self._held[channel] + data)
        return _data(channel, whole)
