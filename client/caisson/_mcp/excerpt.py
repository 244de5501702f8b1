"""Keeps the start and the end of any amount of output, in bounded memory. No I/O."""

import re
from collections.abc import Sequence

# Colours and cursor moves, window titles and links, then any other control character.
_ESCAPES = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)"
    r"|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]"
)


class Excerpt:
    def __init__(self, limit: int, text: str = "") -> None:
        self._limit = limit
        self._head = self._tail = ""
        self._lines = 0
        self.size = 0
        self.add(text)

    def add(self, text: str) -> None:
        self.size += len(text)
        self._lines += text.count("\n")
        self._head += text[: self._limit - len(self._head)]
        self._tail = (self._tail + text)[-self._limit :]

    def text(self, room: int) -> str:
        """At most `room` characters of it, and a line that says what is missing."""
        room = min(room, self._limit)
        if self.size <= room:
            return plain(self._head)
        # The end gets more, since that is where errors and summaries are.
        head = self._head[: room // 3]
        tail = self._tail[len(self._tail) - (room - len(head)) :]
        # Whole lines, unless that would cost half of the part.
        if (end := head.rfind("\n") + 1) > len(head) // 2:
            head = head[:end]
        if (start := tail.find("\n") + 1) < len(tail) // 2:
            tail = tail[start:]
        characters = self.size - len(head) - len(tail)
        lines = self._lines - head.count("\n") - tail.count("\n")
        gap = f"[... {characters} characters in {max(lines, 1)} lines left out ...]"
        return "\n".join([plain(head).removesuffix("\n"), gap, plain(tail)])


def plain(output: str) -> str:
    """Output without terminal escapes, and of a line that was redrawn, only the last state."""
    lines = _ESCAPES.sub("", output).split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)


def shares(room: int, sizes: Sequence[int]) -> list[int]:
    """Divides `room` evenly, but what a short part does not need goes to the longer ones."""
    given = [0] * len(sizes)
    for done, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        given[index] = min(sizes[index], room // (len(sizes) - done))
        room -= given[index]
    return given
