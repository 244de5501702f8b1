"""What running a cell of code returns."""

import base64
import json
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class CodeContext:
    id: str
    language: str
    cwd: str


@dataclass(frozen=True, kw_only=True)
class CodeError:
    name: str
    value: str
    traceback: str
    timed_out: bool


@dataclass(frozen=True, kw_only=True, repr=False)
class Display:
    """A cell's value, or something that it showed. Each form is None if it has no such form.

    All of it is the guest's word: treat `html` as you would any stranger's.
    """

    data: dict[str, str]
    """By media type, as in a notebook."""
    main: bool
    """It is the value of the cell's last expression."""

    def __repr__(self) -> str:
        return f"<Display {(self.text or '')[:60]!r} as {', '.join(sorted(self.data))}>"

    @property
    def text(self) -> str | None:
        return self.data.get("text/plain")

    @property
    def html(self) -> str | None:
        return self.data.get("text/html")

    @property
    def png(self) -> bytes | None:
        return base64.b64decode(self.data["image/png"]) if "image/png" in self.data else None

    @property
    def json(self) -> Any:
        """A list or a dictionary."""
        return self._document("application/json")

    @property
    def table(self) -> Any:
        """A DataFrame's columns, by name."""
        return self._document("application/vnd.caisson.table+json")

    @property
    def chart(self) -> Any:
        """A figure's kind, labels and data."""
        return self._document("application/vnd.caisson.chart+json")

    def _document(self, media_type: str) -> Any:
        return json.loads(self.data.get(media_type, "null"))


@dataclass(frozen=True, kw_only=True)
class Execution:
    stdout: str
    stderr: str
    results: list[Display]
    error: CodeError | None
    execution_count: int
    """Zero if the cell never began."""
    truncated: bool
    """There was more than `max_output`, and the start of a stream or some results are missing."""

    @property
    def ok(self) -> bool:
        return self.error is None

    @property
    def text(self) -> str | None:
        """The value of the last expression, as Python shows it."""
        return next((each.text for each in self.results if each.main), None)
