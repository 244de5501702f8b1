"""Keeps the end of a process's output, in bounded memory."""

import codecs

DEFAULT_MAX_OUTPUT = 16 << 20


class Capture:
    def __init__(self) -> None:
        self.data = bytearray()
        self.truncated = False
        # A character can be split between two chunks.
        self.decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, chunk: bytes, limit: int) -> None:
        self.data += chunk
        if (excess := len(self.data) - limit) > 0:
            del self.data[:excess]
            self.truncated = True
