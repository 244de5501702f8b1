"""Replaces secret values in a stream of bytes, however it is cut.

What the guest sees must not depend on how near a guess came to a value, or with an echoing host it
could learn the value a byte at a time. So:

- The end of a piece may be the start of a value, and waits for the next piece. How much waits
  depends on whether those bytes are of the kind that values are made of, not on whether they match.
- A scope's admin can make a guess into a secret. Secrets are therefore replaced in layers, from the
  root scope down, and each layer sees only what the one above has left.
"""

import string
from collections import deque
from collections.abc import Iterator

from caisson_netgw.credentials.spellings import spellings
from caisson_netgw.http.messages import Field, field, lines

# Replacing is far slower than searching, so it is done this much at a time.
SLICE = 16 * 1024
_VALUES_KEPT = 8
_CREDENTIALS_KEPT = 8
_MAX_CREDENTIALS = 512
_ALWAYS_HELD = (string.ascii_letters + string.digits + "+/=_-").encode()


class _Layer:
    """The secrets of one scope."""

    def __init__(self) -> None:
        self.replacements: dict[bytes, bytes] = {}
        self.longest = 0
        self.alphabet = _ALWAYS_HELD
        self._values: dict[bytes, deque[dict[bytes, bytes]]] = {}
        self._credentials: dict[bytes, bytes] = {}
        self._probes: list[bytes] = []

    def add_value(self, value: bytes, placeholder: bytes) -> None:
        kept = self._values.setdefault(placeholder, deque(maxlen=_VALUES_KEPT))
        if value and (not kept or value not in kept[-1]):
            kept.append(spellings(value, placeholder))
            self.alphabet = bytes(set(self.alphabet).union(*kept[-1]))
            self._rebuild()

    def add_credentials(self, sent: bytes, shown: bytes) -> None:
        if self._credentials.get(sent) != shown and len(shown) <= _MAX_CREDENTIALS:
            self._credentials[sent] = shown
            if len(self._credentials) > _CREDENTIALS_KEPT:
                del self._credentials[next(iter(self._credentials))]
            self._rebuild()

    def found_in(self, data: bytes) -> bool:
        return any(map(data.__contains__, self._probes))

    def matches(self, data: bytes, before: int, covered: int) -> Iterator[tuple[int, bytes]]:
        """Those that start before an index, in order, but for any that lies within earlier ones."""
        starts = dict.fromkeys(self.replacements, -1)
        while True:
            for needle, start in list(starts.items()):
                if start < 0 or start + len(needle) <= covered:
                    starts[needle] = data.find(needle, max(0, covered - len(needle) + 1))
                    if not 0 <= starts[needle] < before:
                        del starts[needle]
            if not starts:
                return
            needle = min(starts, key=lambda each: (starts[each], -len(each)))
            covered = starts[needle] + len(needle)
            yield starts[needle], needle

    def _rebuild(self) -> None:
        forms = {n: new for kept in self._values.values() for v in kept for n, new in v.items()}
        self._probes = list(forms)
        self._probes += [sent for sent in self._credentials if not self.found_in(sent)]
        self.replacements = forms | self._credentials
        self.longest = max(map(len, self.replacements), default=0)


class _Pass:
    """One layer's progress through one stream."""

    def __init__(self, layer: _Layer, same_length: bool) -> None:
        self._layer = layer
        self._same_length = same_length
        self._held = b""
        # How much of that has been replaced already. A second match may start within it.
        self._covered = 0

    def feed(self, data: bytes, *, last: bool) -> bytes:
        layer = self._layer
        data = self._held + data
        sure = len(data)
        if not last:
            tail = data[max(0, sure - layer.longest + 1) :]
            sure -= len(tail) - len(tail.rstrip(layer.alphabet))
        at = self._covered
        pieces = []
        for start, needle in layer.matches(data, sure, at) if layer.found_in(data) else ():
            new, end = layer.replacements[needle], start + len(needle)
            if self._same_length:
                size = end - max(at, start)
                new = new[:size].ljust(size, b"*")
            pieces += [data[at:start], new]
            at = end
        pieces.append(data[at:sure])
        self._held, self._covered = data[sure:], max(0, at - sure)
        return b"".join(pieces)


class Needles:
    """What must not reach one sandbox. Rotated and revoked values stay, as hosts remember them."""

    def __init__(self) -> None:
        # By the depth of their scope, in order.
        self.layers: dict[int, _Layer] = {}

    @property
    def reach(self) -> int:
        """How far to each side a byte's neighbours can decide whether it is replaced."""
        return sum(layer.longest for layer in self.layers.values())

    def add_value(self, value: bytes, placeholder: bytes, depth: int) -> None:
        self._layer(depth).add_value(value, placeholder)

    def add_credentials(self, sent: bytes, shown: bytes, depth: int) -> None:
        """Lets an echo of Basic credentials come back just as the guest wrote them."""
        self._layer(depth).add_credentials(sent, shown)

    def found_in(self, data: bytes) -> bool:
        return any(layer.found_in(data) for layer in self.layers.values())

    def scrub(self, data: bytes, *, same_length: bool = False) -> bytes:
        for layer in self.layers.values():
            if layer.found_in(data):
                data = _Pass(layer, same_length).feed(data, last=True)
        return data

    def scrub_fields(self, fields: list[Field]) -> list[Field]:
        """Returns the same list if nothing is found."""
        if not fields or not self.found_in(lines(fields)):
            return fields
        return [
            field(self.scrub(line[: len(name)]), self.scrub(value))
            if self.found_in(line)
            else (name, value, line)
            for name, value, line in fields
        ]

    def _layer(self, depth: int) -> _Layer:
        if depth not in self.layers:
            self.layers = dict(sorted((self.layers | {depth: _Layer()}).items()))
        return self.layers[depth]


class Scrubber:
    """With `same_length`, the placeholder is cut or padded to fit, so that no offset moves."""

    def __init__(self, needles: Needles, *, same_length: bool = False) -> None:
        self._needles = needles
        self._same_length = same_length
        self._passes: dict[int, _Pass] = {}

    def feed(self, data: bytes) -> Iterator[bytes]:
        if len(data) > SLICE and self._needles.found_in(data):
            for start in range(0, len(data), SLICE):
                yield self._through(data[start : start + SLICE], last=False)
        else:
            yield self._through(data, last=False)

    def end(self) -> bytes:
        """Gives up what waits. More can be fed afterwards."""
        return self._through(b"", last=True)

    def _through(self, data: bytes, *, last: bool) -> bytes:
        for depth, layer in self._needles.layers.items():
            if depth not in self._passes:
                self._passes[depth] = _Pass(layer, self._same_length)
            data = self._passes[depth].feed(data, last=last)
        return data
