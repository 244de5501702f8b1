"""Structured forms of tables, figures and plain values, beside those that IPython displays."""

import json
import math
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from IPython.core.formatters import BaseFormatter
from IPython.display import display

from caisson_guest.interpreter.events import VALUE

TABLE = "application/vnd.caisson.table+json"
CHART = "application/vnd.caisson.chart+json"

_MAX_ITEMS = 1_000_000


def install(shell: Any) -> None:
    if "matplotlib" in sys.modules:
        from caisson_guest.interpreter import charts

        charts.record_box_plots()
        shell.enable_matplotlib("inline")
    if images := sys.modules.get("PIL.Image"):
        images.Image.show = lambda image, title=None: display(image)
    shown = shell.display_formatter
    for media_type, describe in {TABLE: _table, CHART: _chart, VALUE: _value}.items():
        formatter = BaseFormatter(parent=shown, format_type=media_type, print_method="_repr_none_")
        formatter.for_type(object, partial(_as_json, describe))
        shown.formatters[media_type] = formatter


def _as_json(describe: Callable[[object], object], shown: object) -> str | None:
    # These forms are extras. What cannot be described is still displayed as usual.
    with suppress(Exception):
        if (description := describe(shown)) is not None:
            return json.dumps(_Plain().of(description))
    return None


def _is_a(shown: object, module: str, name: str) -> bool:
    """Without importing the module."""
    return isinstance(shown, getattr(sys.modules.get(module), name, ()))


def _table(shown: Any) -> object:
    if not _is_a(shown, "pandas", "DataFrame") or shown.size > _MAX_ITEMS:
        return None
    cells = shown.astype(object).where(shown.notna(), None)
    return {str(name): [_cell(each) for each in column.tolist()] for name, column in cells.items()}


def _cell(value: Any) -> object:
    known = value is None or isinstance(value, str | int | float | list | tuple | dict)
    return value if known or hasattr(value, "isoformat") or hasattr(value, "tolist") else str(value)


def _chart(shown: object) -> object:
    if not _is_a(shown, "matplotlib.figure", "Figure"):
        return None
    from caisson_guest.interpreter import charts

    return charts.describe(shown)


def _value(shown: object) -> object:
    return shown if isinstance(shown, dict | list) else None


class _Plain:
    """Turns a value into what JSON can hold, or raises."""

    def __init__(self) -> None:
        self._left = 2 * _MAX_ITEMS

    def of(self, value: Any) -> object:
        self._left -= 1
        if self._left < 0:
            raise OverflowError
        if isinstance(value, float):
            return value if math.isfinite(value) else None
        if value is None or isinstance(value, str | int):
            return value
        if isinstance(value, dict):
            return {self.of(key): self.of(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.of(each) for each in value]
        if hasattr(value, "isoformat"):
            return value.isoformat()
        if getattr(value, "size", 0) > self._left:
            raise OverflowError
        return self.of(value.tolist())
