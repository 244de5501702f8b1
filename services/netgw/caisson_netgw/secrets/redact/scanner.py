"""Tells how much of a compressed body can go to the guest as it is, without I/O.

A guest could decode more from the start of a body than a library gives: half of a Zstandard block
holds its literals, and any block starts with code tables that describe all of it. So bytes are
cleared only where the sender flushed, or else well behind what has been decoded and found clean.
"""

from collections import deque
from collections.abc import Iterator, Sequence

from caisson_netgw.protocols.syntax import BadMessage
from caisson_netgw.secrets.redact.decompress import Decoder, Inflater
from caisson_netgw.secrets.redact.filters import BodyFilter, Redactor, ending, through
from caisson_netgw.secrets.redact.matcher import SecretMatcher
from caisson_netgw.secrets.redact.stream import StreamRedactor

# For each coding. More than a block of Zstandard can be, or one that zlib writes.
LAG = 256 * 1024
_SLICE = 64 * 1024
# Searching is not paced by the guest's reading, so a bomb is left to be decoded as it is read.
_FREE_OUTPUT = 256 * 1024 * 1024
_MAX_RATIO = 32 * 1024


class _Tap(BodyFilter):
    """Searches what passes, and leaves it as it is."""

    def __init__(self, search: Redactor) -> None:
        self.search = search
        self.count = 0
        self.last_byte = b""

    def feed(self, data: bytes) -> Iterator[bytes]:
        self.count += len(data)
        self.last_byte = data[-1:]
        for step, _ in enumerate(self.search.feed(data)):
            if step:
                yield b""
        yield data

    def end(self) -> bytes:
        self.search.end()
        return b""


class Scanner:
    """`search` gets the decoded body.

    Input that runs out just as it decodes to one of `endings` counts as flushed. That is for
    streams whose flushes cannot be told, and only for decoders that give all that they can.
    """

    def __init__(
        self,
        matcher: SecretMatcher,
        decoders: Sequence[Decoder],
        search: Redactor,
        endings: tuple[bytes, ...] = (),
    ) -> None:
        self._matcher = matcher
        self._decoders = decoders
        self._endings = endings
        # Each coding's own bytes too, as a gzip header has room for a name and a comment.
        self._coded = [StreamRedactor(matcher) for _ in decoders]
        self._taps = [_Tap(each) for each in (*self._coded, search)]
        self._steps: list[BodyFilter] = [self._taps[0]]
        for decoder, tap in zip(decoders, self._taps[1:], strict=True):
            self._steps += [decoder, tap]
        # How much had been fed when how much had been decoded, for what is not yet known clean.
        self._marks: deque[tuple[int, int]] = deque()
        self.cleared = 0
        # A decoder that stands at `cleared`, if the stream could be carried on from there.
        self.resumable = self._checkpoint()

    @property
    def stopped(self) -> bool:
        """Whether it found a value, or gave up."""
        if self._taps[-1].count > _FREE_OUTPUT + _MAX_RATIO * self._taps[0].count:
            return True
        return any(tap.search.changed for tap in self._taps)

    def feed(self, data: bytes) -> Iterator[None]:
        """Yields after each bounded amount of work. Once it has stopped, nothing more clears."""
        before = self._taps[-1].count
        for at in range(0, len(data), _SLICE):
            for _ in through(self._steps, data[at : at + _SLICE]):
                if self.stopped:
                    return
                yield
            self._clear_behind()
        last = self._taps[-1]
        if not (last.search.waiting or any(each.holds_value for each in self._coded)):
            if all(decoder.flushed for decoder in self._decoders):
                self.cleared, self.resumable = self._taps[0].count, self._checkpoint()
            elif last.count > before and last.last_byte.endswith(self._endings):
                self.cleared, self.resumable = self._taps[0].count, None

    def end(self) -> Iterator[None]:
        for _ in ending(self._steps):
            yield
        if not self.stopped:
            self.cleared = self._taps[0].count

    def _clear_behind(self) -> None:
        fed, last = self._taps[0].count, self._taps[-1]
        if self._marks and self._marks[-1][1] == last.count:
            self._marks.pop()
        self._marks.append((fed, last.count))
        lag = LAG * len(self._decoders) + self._matcher.reach
        while self._marks and self._marks[0][1] <= last.count - last.search.waiting:
            if (behind := self._marks.popleft()[0] - lag) > self.cleared:
                self.cleared, self.resumable = behind, None
        if fed - self.cleared > 2 * lag:
            raise BadMessage("has a compressed body that gives nothing for too long")

    def _checkpoint(self) -> Inflater | None:
        first, *others = self._decoders
        return first.copy() if isinstance(first, Inflater) and not others else None
