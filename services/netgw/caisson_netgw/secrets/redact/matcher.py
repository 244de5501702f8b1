"""What must not reach one sandbox, and where it lies in a run of bytes.

Every byte of every match is hidden, also where matches overlap. The exception is a pattern that
may be a guess: were it to match the edge of a value, an echoing host would confirm the guess, and
the value could be learnt a byte at a time. A scope's admin can make a guess into a secret, and a
guest can make one into a Basic login. So patterns are sought in layers, from the root scope down to
the logins, and each layer searches bytes in which the matches of those before it are masked.
"""

import heapq
import itertools
import string
from collections import deque
from collections.abc import Iterator, Sequence

from caisson_netgw.protocols.http import Field, field, lines
from caisson_netgw.secrets.redact.encodings import encoded_forms
from caisson_netgw.secrets.redact.multi_search import MultiSearch

# Its start, its end and what replaces it.
Match = tuple[int, int, bytes]

_VALUES_KEPT = 8
_RETIRED_KEPT = 64
_LOGINS_KEPT = 8
_MAX_LOGIN = 512
# No value holds a control character.
_MASK = b"\x1a"
_ALWAYS_HELD = (string.ascii_letters + string.digits + "+/=_-").encode() + _MASK
# By chance, an outer value can end with the first bytes of an inner one, or start with its last.
_CHANCE_OVERLAPS = tuple(itertools.product(range(3), repeat=2))
_MIN_TO_OVERLAP = 16


class _Layer:
    def __init__(self, replacements: dict[bytes, bytes], outer: Sequence["_Layer"]) -> None:
        self.longest = max(map(len, replacements), default=0)
        # Those that can occur where no outer layer finds anything.
        self.probes: list[bytes] = []
        self._replacements: dict[bytes, bytes] = {}
        for pattern, new in replacements.items():
            masked = _masked(pattern, _search(outer, pattern))
            if masked == pattern:
                self.probes.append(pattern)
            if masked.strip(_MASK):
                self._replacements[masked] = new

    def allow_for_overlaps(self) -> None:
        """Lets a pattern match with its very ends masked, whatever lies under the mask."""
        for pattern, new in list(self._replacements.items()):
            if len(pattern.strip(_MASK)) >= _MIN_TO_OVERLAP:
                for left, right in _CHANCE_OVERLAPS:
                    middle = pattern[left : len(pattern) - right]
                    self._replacements.setdefault(_MASK * left + middle + _MASK * right, new)

    def matches(self, data: bytes) -> Iterator[Match]:
        """In order, but for any that lies within another."""
        found = ((data.find(pattern), -len(pattern), pattern) for pattern in self._replacements)
        ahead = sorted(each for each in found if each[0] >= 0)
        covered = 0
        while ahead:
            start, _, pattern = heapq.heappop(ahead)
            if start + len(pattern) > covered:
                covered = start + len(pattern)
                yield start, covered, self._replacements[pattern]
            if (start := data.find(pattern, covered - len(pattern) + 1)) >= 0:
                heapq.heappush(ahead, (start, -len(pattern), pattern))


def _search(layers: Sequence[_Layer], data: bytes) -> list[Match]:
    found: list[Match] = []
    for layer in layers:
        if matches := list(layer.matches(data)):
            found += matches
            data = _masked(data, matches)
    return sorted(found, key=lambda match: (match[0], -match[1]))


def _masked(data: bytes, matches: list[Match]) -> bytes:
    masked = bytearray(data)
    for start, end, _ in matches:
        masked[start:end] = _MASK * (end - start)
    return bytes(masked)


class SecretMatcher:
    """Rotated and revoked values stay, as hosts remember them."""

    def __init__(self) -> None:
        # How far to each side a byte's neighbours can decide whether it is replaced.
        self.reach = 0
        # No match spans a byte that is not one of these.
        self.alphabet = _ALWAYS_HELD
        # By the depth of their scope, and by placeholder.
        self._values: dict[int, dict[bytes, deque[bytes]]] = {}
        self._logins: dict[bytes, bytes] = {}
        self._scopes: list[_Layer] = []
        self._layers: list[_Layer] = []
        # Apart, as a guest can bring a new login with every request.
        self._value_search = self._login_search = MultiSearch(())
        # How many bytes at the start of each compressed object hold none of today's values.
        self.clean_starts: dict[bytes, int] = {}

    def add_values(self, values: Sequence[tuple[bytes, bytes, int]]) -> None:
        """Each is a value, its placeholder and the depth of its scope."""
        changed = False
        for value, placeholder, depth in values:
            scope = self._values.setdefault(depth, {})
            kept = scope.setdefault(placeholder, deque(maxlen=_VALUES_KEPT))
            if value in kept:
                kept.remove(value)
                kept.append(value)
            elif value:
                kept.append(value)
                changed = True
        if changed:
            self.clean_starts = {}
            self._forget_oldest({placeholder for _, placeholder, _ in values})
            self._layer_values()
            self._layer_logins()

    def add_login(self, sent: bytes, shown: bytes) -> None:
        """Lets an echo of Basic credentials come back just as the guest wrote them."""
        if self._logins.get(sent) != shown and len(shown) <= _MAX_LOGIN:
            self._logins[sent] = shown
            if len(self._logins) > _LOGINS_KEPT:
                del self._logins[next(iter(self._logins))]
            self._layer_logins()

    def found_in(self, data: bytes) -> bool:
        return self._value_search.found_in(data) or self._login_search.found_in(data)

    def replace(
        self, data: bytes, at: int, until: int, *, same_length: bool = False
    ) -> tuple[bytes, int]:
        """Redacts a stretch in its context. Also gives where it stopped, which a match can move on.

        With `same_length`, the placeholder is cut or padded to fit, so that no offset moves.
        """
        pieces = []
        for start, end, new in _search(self._layers, data):
            if start < until and end > at:
                size = end - max(at, start)
                pieces += [data[at:start], new[:size].ljust(size, b"*") if same_length else new]
                at = end
        return b"".join([*pieces, data[at:until]]), max(at, until)

    def redact(self, data: bytes, *, same_length: bool = False) -> bytes:
        if not self.found_in(data):
            return data
        return self.replace(data, 0, len(data), same_length=same_length)[0]

    def redact_fields(self, fields: list[Field]) -> list[Field]:
        """Returns the same list if nothing is found."""
        if not fields or not self.found_in(lines(fields)):
            return fields
        return [
            field(self.redact(line[: len(name)]), self.redact(value))
            if self.found_in(line)
            else (name, value, line)
            for name, value, line in fields
        ]

    def _forget_oldest(self, current: set[bytes]) -> None:
        """Each new header set brings new placeholders, and each would slow every search."""
        for scope in self._values.values():
            for placeholder in [each for each in scope if each not in current][:-_RETIRED_KEPT]:
                del scope[placeholder]

    def _layer_values(self) -> None:
        self._scopes = []
        for _, scope in sorted(self._values.items()):
            forms: dict[bytes, bytes] = {}
            for placeholder, kept in scope.items():
                for value in kept:
                    forms |= encoded_forms(value, placeholder)
            self.alphabet = bytes(set(self.alphabet).union(*forms))
            layer = _Layer(forms, self._scopes)
            if self._scopes:
                layer.allow_for_overlaps()
            self._scopes.append(layer)
        self._value_search = MultiSearch([each for layer in self._scopes for each in layer.probes])

    def _layer_logins(self) -> None:
        self._layers = [*self._scopes, _Layer(self._logins, self._scopes)]
        self.reach = sum(layer.longest for layer in self._layers)
        self._login_search = MultiSearch(self._layers[-1].probes)


class ExtendedMatcher(SecretMatcher):
    """For one response: all that the sandbox's matcher holds at any moment, and `replacements`."""

    def __init__(self, shared: SecretMatcher, replacements: dict[bytes, bytes]) -> None:
        self._shared = shared
        self._own = _Layer(replacements, ())
        self._own_alphabet = bytes(set().union(*replacements))

    @property
    def reach(self) -> int:  # type: ignore[override]
        return self._shared.reach + self._own.longest

    @property
    def alphabet(self) -> bytes:  # type: ignore[override]
        return self._shared.alphabet + self._own_alphabet

    @property
    def clean_starts(self) -> dict[bytes, int]:  # type: ignore[override]
        return self._shared.clean_starts

    @property
    def _layers(self) -> list[_Layer]:  # type: ignore[override]
        return [self._own, *self._shared._layers]

    def found_in(self, data: bytes) -> bool:
        return any(each in data for each in self._own.probes) or self._shared.found_in(data)
