"""Sizes such as `512M` and durations such as `90s`."""

import math
import re
from datetime import timedelta
from fractions import Fraction
from typing import TypeAlias

from caisson.errors import InvalidArgumentError

Size: TypeAlias = int | str
"""A number of MiB, or text such as `512M` or `1.5GiB`."""
Duration: TypeAlias = float | str | timedelta
"""A number of seconds, a `timedelta`, or text such as `90s` or `1h30m`."""

_NUMBER = r"(?:[0-9]{1,20}(?:\.[0-9]{1,20})?|\.[0-9]{1,20})"
_SIZE = re.compile(rf"({_NUMBER}) *(?:([kmgt])(?:i|ib|b)?)?")
_MEBIBYTES: dict[str, Fraction | int] = {
    "k": Fraction(1, 1024),
    "m": 1,
    "g": 1024,
    "t": 1024 * 1024,
}
_SPAN = re.compile(rf"({_NUMBER}) *([a-z]+) *")
_SECONDS = {
    name: length
    for names, length in [
        ("ms", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 7 * 86400),
    ]
    for name in names.split()
}
_MAX_SECONDS = 2**32 - 1


def mebibytes(size: Size) -> int:
    """A size in whole MiB, rounded up. `G`, `GB` and `GiB` all mean 1024 MiB."""
    match = _SIZE.fullmatch(str(size).strip().lower())
    if not match or not Fraction(match[1]):
        raise InvalidArgumentError(
            f"{size!r} is not a size. Write one above zero, such as 512M or 2G."
        )
    return math.ceil(Fraction(match[1]) * _MEBIBYTES[match[2] or "m"])


def seconds(duration: Duration) -> float:
    """A duration in seconds. `off` and `never` are zero, which turns a timer off."""
    if isinstance(duration, timedelta):
        total = duration.total_seconds()
    elif isinstance(duration, str):
        total = _parse_duration(duration.strip().lower())
    else:
        total = duration
    if not 0 <= total <= _MAX_SECONDS:
        raise InvalidArgumentError(
            f"{duration!r} is not a duration. Write one such as 90s, 15m or 6h, up to 136 years."
        )
    return total


def _parse_duration(text: str) -> float:
    if text in ("off", "never"):
        return 0
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if not text or _SPAN.sub("", text):
        return math.nan
    return sum(float(count) * _SECONDS.get(unit, math.nan) for count, unit in _SPAN.findall(text))
