"""Fills a record from the message that has the same field names."""

import functools
import typing
from collections.abc import Callable
from dataclasses import is_dataclass
from datetime import UTC, datetime
from types import UnionType
from typing import Any, Literal, TypeVar, cast

from google.protobuf.message import Message

Record = TypeVar("Record")


def to_record(kind: type[Record], message: Message) -> Record:
    readers = _readers(cast(Any, kind), message.DESCRIPTOR)
    return kind(**{name: read(message) for name, read in readers})


@functools.cache
def _readers(kind: Any, descriptor: Any) -> list[tuple[str, Callable[[Any], Any]]]:
    fields = descriptor.fields_by_name
    hints = typing.get_type_hints(kind)
    return [(name, _reader(hint, fields[name])) for name, hint in hints.items()]


def _reader(hint: Any, field: Any) -> Callable[[Any], Any]:
    if isinstance(hint, UnionType):
        present = _reader(typing.get_args(hint)[0], field)
        return lambda message: present(message) if message.HasField(field.name) else None
    convert = _converter(hint, field)
    return lambda message: convert(getattr(message, field.name))


def _converter(hint: Any, field: Any) -> Callable[[Any], Any]:
    origin = typing.get_origin(hint)
    if origin is list:
        convert = _converter(typing.get_args(hint)[0], field)
        return lambda items: [convert(item) for item in items]
    if origin is dict:
        return dict
    if origin is Literal:
        prefix = field.enum_type.values[0].name.removesuffix("UNSPECIFIED")
        names = {v.number: v.name.removeprefix(prefix).lower() for v in field.enum_type.values}
        return lambda number: names.get(number, "unspecified")
    if hint is datetime:
        return lambda timestamp: timestamp.ToDatetime(UTC)
    if isinstance(hint, type) and is_dataclass(hint):
        return functools.partial(to_record, hint)
    return lambda value: value
