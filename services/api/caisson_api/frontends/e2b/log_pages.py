"""The part of a sandbox's or a build's log that a query asks for. No I/O."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, get_args

from google.protobuf.timestamp_pb2 import Timestamp
from pydantic import Field

from caisson_api.frontends.e2b.routes import Fields

Level = Literal["debug", "info", "warn", "error"]
Direction = Literal["forward", "backward"]
_RANKS = {level: rank for rank, level in enumerate(get_args(Level))}


class Entry(NamedTuple):
    time: Timestamp
    level: Level
    message: str
    # What else this kind of log has in an entry.
    rest: dict[str, Any]

    def view(self) -> dict[str, Any]:
        time = self.time.ToJsonString()
        return {"timestamp": time, "level": self.level, "message": self.message, **self.rest}


class LogQuery(Fields):
    # In milliseconds, and inclusive.
    cursor: int | None = Field(default=None, ge=0)
    limit: int = Field(default=1000, ge=0, le=1000)
    direction: Direction = "forward"
    level: Level = "debug"
    search: str = ""

    def select(self, oldest_first: Iterable[Entry]) -> list[Entry]:
        sign = 1 if self.direction == "forward" else -1
        matching = [
            entry
            for entry in oldest_first
            if self.cursor is None or sign * (entry.time.ToMilliseconds() - self.cursor) >= 0
            if _RANKS[entry.level] >= _RANKS[self.level] and self.search in entry.message
        ]
        return matching[::sign][: self.limit]
