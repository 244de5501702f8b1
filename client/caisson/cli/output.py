"""All that the command line prints of its own. None of it can carry a terminal escape."""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import click

from caisson._text import printable
from caisson.errors import CaissonError, InternalError

CLOSED_PIPE = 141
"""What a shell reports for a program that SIGPIPE ended."""

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def print_line(text: str) -> None:
    click.echo(printable(text))


def note(text: str) -> None:
    click.echo(f"caisson: {printable(text, lines=True)}", err=True)


def report(error: Exception) -> None:
    if isinstance(error, CaissonError):
        trace = f", trace {error.trace_id}" * bool(
            isinstance(error, InternalError) and error.trace_id
        )
        note(f"{error} [{error.reason}{trace}]")
    elif isinstance(error, UnicodeError):
        note("Arguments, names and variables must be valid UTF-8.")
    elif isinstance(error, OSError) and error.filename:
        note(f"{error.filename}: {error.strerror}")
    else:
        note(str(error))


def print_json(value: object) -> None:
    click.echo(json.dumps(value, default=_plain, indent=2))


def print_json_line(value: object) -> None:
    click.echo(json.dumps(value, default=_plain))


def _plain(value: Any) -> object:
    from google.protobuf import json_format

    if isinstance(value, datetime):
        return value.isoformat().replace("+00:00", "Z")
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return json_format.MessageToDict(
        value, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """With no `headers`, prints the rows alone."""
    table = [[printable(str(cell)) or "-" for cell in row] for row in (headers, *rows) if row]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
    click.echo("\n".join(lines))


def labels_text(labels: Mapping[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in sorted(labels.items()))


def size_text(size: float) -> str:
    """A number of bytes, as in `1.5G`."""
    units = ["B", "K", "M", "G", "T"]
    while size >= 1024 and len(units) > 1:
        size, units = size / 1024, units[1:]
    return f"{round(size, 1):g}{units[0]}"


def duration_text(seconds: int, *, units: int = 4) -> str:
    """A duration, as in `1h30m`, cut to its largest `units`."""
    spans = []
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        count, seconds = divmod(seconds, length)
        spans += [f"{count}{unit}"] * bool(count)
    return "".join(spans[:units]) or "0s"


def age_text(time: datetime) -> str:
    return duration_text(max(int((datetime.now(UTC) - time).total_seconds()), 0), units=1)


def time_text(time: datetime) -> str:
    return time.astimezone().isoformat(timespec="seconds")
