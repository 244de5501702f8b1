"""Replaces secret values in a stream of bytes, however it is cut.

The end of a piece may be the start of a value, and waits for the next piece. How much waits depends
on whether those bytes are of the kind that values are made of, not on whether they match: else an
echoing host would tell the guest how near its guess came.
"""

from collections.abc import Iterator

from caisson_netgw.secrets.redact.matcher import SecretMatcher

# Replacing is far slower than searching, so it is done this much at a time.
SLICE = 16 * 1024


class StreamRedactor:
    def __init__(self, matcher: SecretMatcher, *, same_length: bool = False) -> None:
        self._matcher = matcher
        self.same_length = same_length
        self.changed = False
        # The end of what was fed, and how much of that has been passed on already.
        self._tail = b""
        self._passed = 0

    @property
    def waiting(self) -> int:
        return len(self._tail) - self._passed

    @property
    def holds_value(self) -> bool:
        """Whether one is among the bytes that wait."""
        return self._matcher.found_in(self._tail)

    def feed(self, data: bytes) -> Iterator[bytes]:
        window = self._tail + data
        if not self._matcher.found_in(window):
            yield self._advance(window, search=False)
            return
        for start in range(0, len(data), SLICE):
            yield self._advance(self._tail + data[start : start + SLICE], search=True)

    def end(self) -> bytes:
        """Gives up what waits. More can be fed afterwards."""
        window, passed, self._tail, self._passed = self._tail, self._passed, b"", 0
        if not self._matcher.found_in(window):
            return window[passed:]
        return self._replace(window, passed, len(window))[0]

    def _replace(self, window: bytes, at: int, until: int) -> tuple[bytes, int]:
        clean, end = self._matcher.replace(window, at, until, same_length=self.same_length)
        self.changed |= clean != window[at:end]
        return clean, end

    def _advance(self, window: bytes, *, search: bool) -> bytes:
        matcher, at = self._matcher, self._passed
        end = window[max(0, len(window) - 2 * matcher.reach) :]
        run = len(end) - len(end.rstrip(matcher.alphabet))
        sure = len(window) - min(run, matcher.reach)
        if search:
            clean, at = self._replace(window, at, sure)
        else:
            clean, at = window[at:sure], max(at, sure)
        self._tail = window[len(window) - run :]
        self._passed = at - (len(window) - run)
        return clean
