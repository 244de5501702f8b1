"""A build's log. A guest writes most of it, so it is bounded and made safe for a terminal."""

import asyncio
import re

from caisson_proto.api.v1.build_pb2 import BuildLogLine

MAX_LINE_BYTES = 2000
MAX_OUTPUT_LINES = 20_000
MAX_OUTPUT_BYTES = 4 << 20
_TAIL_BYTES = 600
_BATCH_LINES = 200
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def printable(text: str) -> str:
    """One line, without colours or control characters."""
    text = re.sub(r"[\t\r\n]", " ", _ESCAPES.sub("", text))
    return "".join(each if each.isprintable() else "?" for each in text).rstrip()


class BuildLog:
    def __init__(self) -> None:
        self.step = "base"
        self.news = asyncio.Event()
        self._unsent: list[BuildLogLine] = []
        self._partial = b""
        self._tail = b""
        self._lines_left, self._bytes_left = MAX_OUTPUT_LINES, MAX_OUTPUT_BYTES

    def say(self, text: str) -> None:
        line = BuildLogLine(step=self.step, text=printable(text[:MAX_LINE_BYTES]))
        line.time.GetCurrentTime()
        self._unsent.append(line)
        self.news.set()

    def output(self, data: bytes) -> None:
        self._tail = (self._tail + data)[-_TAIL_BYTES:]
        if self._full:
            return
        *lines, rest = re.split(rb"[\r\n]+", self._partial + data)
        self._partial = rest[:MAX_LINE_BYTES]
        for line in filter(None, lines):
            self.say(line[:MAX_LINE_BYTES].decode(errors="replace"))
            self._lines_left -= 1
            self._bytes_left -= len(line[:MAX_LINE_BYTES])
            if self._full:
                self.say("The log is full, so the commands' output is left out from here on.")
                return

    def end_output(self) -> list[str]:
        """Gives the last lines of the command that has ended, even if the log is full."""
        tail = self._tail.decode(errors="replace").splitlines()
        self.output(b"\n")
        self._tail = b""
        return [line for line in map(printable, tail) if line]

    def take(self) -> list[BuildLogLine]:
        batch, self._unsent = self._unsent[:_BATCH_LINES], self._unsent[_BATCH_LINES:]
        if not self._unsent:
            self.news.clear()
        return batch

    @property
    def _full(self) -> bool:
        return self._lines_left <= 0 or self._bytes_left <= 0
