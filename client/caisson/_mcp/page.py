"""Picks one reply's worth of lines out of a file that streams by. No I/O."""

import codecs


class Page:
    def __init__(self, first_line: int, limit: int) -> None:
        self._first_line = first_line
        self._limit = limit
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._skipped = 0
        self._kept = ""

    @property
    def is_full(self) -> bool:
        return len(self._kept) > self._limit

    def add(self, data: bytes) -> None:
        *skipped, rest = data.split(b"\n", self._first_line - 1 - self._skipped)
        self._skipped += len(skipped)
        if self._skipped == self._first_line - 1 and not self.is_full:
            self._kept += self._decoder.decode(rest)

    def text(self) -> str:
        """The lines exactly as they are, then a note if there are more."""
        if not self.is_full:
            whole = self._kept + self._decoder.decode(b"", final=True)
            if whole:
                return whole
            return f"[The file has no line {self._first_line}.]"
        shown = self._kept[: self._limit]
        if "\n" not in shown:
            cut = f"Line {self._first_line} is cut here"
            return f"{shown}\n[{cut}. The next is first_line={self._first_line + 1}.]"
        shown = shown[: shown.rindex("\n") + 1]
        following = self._first_line + shown.count("\n")
        return f"{shown}[There is more. Go on with first_line={following}.]"
