"""Reads and writes a JSON document one value at a time, so that it is never in memory whole."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from caisson_netgw.protocols.syntax import BadMessage

MAX_VALUE_CHARACTERS = 8 * 1024 * 1024
_SPACE = re.compile(r"[ \t\r\n]*")
# Until one of these comes, a number may go on in the next piece.
_AFTER_VALUE = re.compile(r"[ \t\r\n,:\]}]")
_DECODER = json.JSONDecoder()


def _malformed() -> BadMessage:
    return BadMessage("is not the JSON that was asked for")


class JsonReader:
    """After each step of `members` or `elements`, read that member with any one method."""

    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._pieces = codecs.iterdecode(pieces, "utf-8")
        self._text = ""
        self._at = 0

    def members(self) -> Iterator[str]:
        for _ in self._between("{", "}"):
            if not isinstance(key := self.value(), str):
                raise _malformed()
            self._take(":")
            yield key

    def elements(self) -> Iterator[None]:
        return self._between("[", "]")

    def left_out(self) -> Iterator[tuple[str, None]]:
        """Reads past an object, as members that `object_of` does not write."""
        for key in self.members():
            self.value()
            yield key, None

    def value(self) -> Any:
        return self.value_and_text()[0]

    def text(self) -> str:
        return self.value_and_text()[1]

    def value_and_text(self) -> tuple[Any, str]:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                if _AFTER_VALUE.match(self._text, end):
                    start, self._at = self._at, end
                    return value, self._text[start:end]
            except (ValueError, RecursionError):
                pass
            held = len(self._text) - self._at
            if held >= MAX_VALUE_CHARACTERS:
                raise BadMessage(f"has a JSON value of more than {MAX_VALUE_CHARACTERS >> 20} MiB")
            # Doubling keeps the time that is spent on failed tries in proportion.
            self._read(min(held, MAX_VALUE_CHARACTERS - held))

    def _between(self, opening: str, closing: str) -> Iterator[None]:
        self._take(opening)
        if self._peek() == closing:
            self._at += 1
            return
        yield
        while self._take("," + closing) == ",":
            yield

    def _peek(self) -> str:
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space
            self._at = space.end()
            if self._at < len(self._text):
                return self._text[self._at]
            self._read(1)

    def _take(self, expected: str) -> str:
        if (character := self._peek()) not in expected:
            raise _malformed()
        self._at += 1
        return character

    def _read(self, wanted: int) -> None:
        parts = [self._text[self._at :]]
        try:
            while wanted > 0 and (piece := next(self._pieces, "")):
                parts.append(piece)
                wanted -= len(piece)
        except UnicodeError:
            raise _malformed() from None
        if len(parts) == 1:
            raise _malformed()
        self._text, self._at = "".join(parts), 0


def compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def array_of(elements: Iterable[str | None]) -> Iterator[str]:
    """None is left out. It yields for those too, so that its reader can pause anywhere."""
    separator = ""
    yield "["
    for element in elements:
        yield "" if element is None else separator + element
        separator = separator if element is None else ","
    yield "]"


def object_of(members: Iterable[tuple[str, str | Iterator[str] | None]]) -> Iterator[str]:
    """Each value is JSON's text, or the pieces of it, or None to leave the member out."""
    separator = ""
    yield "{"
    for key, value in members:
        if value is None:
            yield ""
            continue
        yield f"{separator}{json.dumps(key)}:"
        yield from [value] if isinstance(value, str) else value
        separator = ","
    yield "}"
