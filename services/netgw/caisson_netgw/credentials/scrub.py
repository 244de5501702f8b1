"""Replaces secret values in a stream of bytes, however it is cut.

The end of each piece may be the start of a value, so it waits for the next piece. How much waits
depends only on whether those bytes are of the kind that values are made of, and never on whether
they match. Otherwise a guest with an echoing host could learn a value a byte at a time, by watching
which of its guesses are delayed.
"""

import base64
import json
import string
from collections import deque
from collections.abc import Iterator
from urllib.parse import quote_from_bytes

from caisson_netgw.http.messages import Field, field, lines

_VALUES_KEPT = 8
_CREDENTIALS_KEPT = 8
_MAX_USER_NAME = 512
# A shorter run of base64 would turn up by chance.
_MIN_ENCODED = 8
_ALWAYS_HELD = (string.ascii_letters + string.digits + "+/=_-").encode()


def spellings(value: bytes, placeholder: bytes) -> dict[bytes, bytes]:
    """The forms in which hosts commonly echo a value, each with what replaces it."""
    escaped = json.dumps(value.decode(errors="replace"))[1:-1].encode()
    forms = dict.fromkeys(
        (value, escaped, escaped.replace(b"/", b"\\/"), quote_from_bytes(value, "").encode()),
        placeholder,
    )
    for offset in range(3):
        encoded = _base64_at(value, offset)
        if len(encoded) >= _MIN_ENCODED:
            for form in (encoded, encoded.replace(b"+", b"-").replace(b"/", b"_")):
                forms.setdefault(form, _base64_at(placeholder, offset))
    return forms


def _base64_at(data: bytes, offset: int) -> bytes:
    """The characters that depend on `data` alone, when it follows `offset` other bytes."""
    encoded = base64.b64encode(bytes(offset) + data)
    return encoded[(offset * 8 + 5) // 6 : (offset + len(data)) * 8 // 6]


class Needles:
    """What must not reach one sandbox. Rotated and revoked values stay, as hosts remember them."""

    def __init__(self) -> None:
        self.replacements: dict[bytes, bytes] = {}
        self.longest = 0
        self.alphabet = _ALWAYS_HELD
        self._values: dict[str, deque[dict[bytes, bytes]]] = {}
        self._credentials: dict[bytes, bytes] = {}
        self._probes: list[bytes] = []

    def add_value(self, name: str, value: bytes, placeholder: bytes) -> None:
        kept = self._values.setdefault(name, deque(maxlen=_VALUES_KEPT))
        if value and (not kept or kept[-1].get(value) != placeholder):
            kept.append(spellings(value, placeholder))
            self._rebuild()
            self.alphabet = bytes(set(self.alphabet).union(*kept[-1]))

    def add_credentials(self, sent: bytes, shown: bytes) -> None:
        """Lets an echo of Basic credentials come back just as the guest wrote them."""
        if self._credentials.get(sent) != shown and len(shown) <= _MAX_USER_NAME:
            self._credentials[sent] = shown
            if len(self._credentials) > _CREDENTIALS_KEPT:
                del self._credentials[next(iter(self._credentials))]
            self._rebuild()

    def found_in(self, data: bytes) -> bool:
        return any(map(data.__contains__, self._probes))

    def scrub(self, data: bytes) -> bytes:
        return self.replace(data, len(data), same_length=False)[0]

    def scrub_fields(self, fields: list[Field]) -> list[Field]:
        """Returns the same list if nothing is found."""
        if not self.found_in(lines(fields)):
            return fields
        return [
            field(self.scrub(line[: len(name)]), self.scrub(value))
            if self.found_in(line)
            else (name, value, line)
            for name, value, line in fields
        ]

    def replace(self, data: bytes, before: int, *, same_length: bool) -> tuple[bytes, int]:
        """Replaces the matches that start before an index. Returns the result and where it ends."""
        if not self.found_in(data):
            return data[:before], before
        starts = {needle: data.find(needle) for needle in self.replacements}
        pieces = []
        at = 0
        while starts := {n: start for n, start in starts.items() if 0 <= start < before}:
            needle = min(starts, key=lambda n: (starts[n], -len(n)))
            new = self.replacements[needle]
            if same_length:
                new = new[: len(needle)].ljust(len(needle), b"*")
            pieces += [data[at : starts[needle]], new]
            at = starts[needle] + len(needle)
            starts = {n: start if start >= at else data.find(n, at) for n, start in starts.items()}
        pieces.append(data[at:before])
        return b"".join(pieces), max(at, before)

    def _rebuild(self) -> None:
        forms = {n: new for kept in self._values.values() for v in kept for n, new in v.items()}
        self._probes = list(forms)
        self._probes += [sent for sent in self._credentials if not self.found_in(sent)]
        self.replacements = forms | self._credentials
        self.longest = max(map(len, self.replacements), default=0)


class Scrubber:
    """With `same_length`, the placeholder is cut or padded to fit, so that no offset moves."""

    def __init__(self, needles: Needles, *, same_length: bool = False) -> None:
        self._needles = needles
        self._same_length = same_length
        self._held = b""

    def feed(self, data: bytes) -> Iterator[bytes]:
        data = self._held + data
        tail = data[max(0, len(data) - self._needles.longest + 1) :]
        sure = len(data) - len(tail) + len(tail.rstrip(self._needles.alphabet))
        clean, end = self._needles.replace(data, sure, same_length=self._same_length)
        self._held = data[end:]
        yield clean

    def end(self) -> bytes:
        """Gives up what waits. More can be fed afterwards."""
        held, self._held = self._held, b""
        return self._needles.replace(held, len(held), same_length=self._same_length)[0]
