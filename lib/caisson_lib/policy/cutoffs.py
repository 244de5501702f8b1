"""The date or the age after a profile's name, as in `pypi@2026-03-01` and `npm@7d`."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime

from caisson_lib.policy.error import PolicyError, quoted

_DAY = 86400
_UNITS = {"w": 7 * _DAY, "d": _DAY, "h": 3600}
_AGE = re.compile(r"([0-9]{1,5}) ?([wdh])")
_DATE = re.compile(r"[12][0-9]{3}-[0-9]{2}-[0-9]{2}")
_MOMENT = re.compile(_DATE.pattern + r"[T ][0-9]{2}:[0-9]{2}(:[0-9]{2})?(Z|[+-][0-9]{2}:[0-9]{2})")


@dataclass(frozen=True, slots=True)
class Cutoff:
    text: str
    # An age, or else a time since the epoch.
    seconds: int
    relative: bool = False

    def last_second(self, now: float) -> int:
        """What was released after it is hidden."""
        return int(now) - self.seconds if self.relative else self.seconds


def parse_cutoff(text: str) -> Cutoff:
    text = text.strip().upper()
    if (age := _AGE.fullmatch(text.lower())) and (count := int(age[1])):
        return Cutoff(f"{count}{age[2]}", count * _UNITS[age[2]], relative=True)
    try:
        if _DATE.fullmatch(text):
            return Cutoff(text, int(datetime.fromisoformat(f"{text}T23:59:59Z").timestamp()))
        if _MOMENT.fullmatch(text):
            seconds = int(datetime.fromisoformat(text).timestamp())
            if _MOMENT.fullmatch(normal := format_time(seconds)):
                return Cutoff(normal, seconds)
    except ValueError:
        pass
    raise PolicyError(
        f"{quoted(text.lower())} is not a date or an age. Write a day such as 2026-03-01, a time "
        "such as 2026-03-01T12:00Z, or an age such as 12h, 7d or 2w."
    )


def format_time(seconds: int) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
