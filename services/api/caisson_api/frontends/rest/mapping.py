"""Between a request's path, query and JSON body and its message. Nothing is silently dropped."""

import difflib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any
from urllib.parse import parse_qsl, unquote

from google.protobuf import json_format
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import Message

from caisson_api.model.rpcs import Rpc
from caisson_lib.base.errors import CaissonError, Reason

_MAX_QUERY_FIELDS = 1024
# The api fills these in from a raw body.
_BODY_FIELDS = ("data", "last")
_BASE64 = re.compile(r"[A-Za-z0-9+/_\r\n-]*[=\r\n]*")
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def _invalid(message: str) -> CaissonError:
    return CaissonError(Reason.INVALID_ARGUMENT, message)


def _unknown(kind: str, name: str, known: Iterable[str]) -> CaissonError:
    nearest = difflib.get_close_matches(name[:100], list(known), n=1, cutoff=0)
    hint = f"Did you mean {nearest[0]}?" if nearest else "Leave it out."
    return _invalid(f"Unknown {kind} {name[:100]!r}. {hint}")


def has_json_body(rpc: Rpc) -> bool:
    return rpc.route.method not in ("GET", "DELETE") and not rpc.route.raw_body


def path_fields(rpc: Rpc) -> list[str]:
    return re.findall(r"\{(\w+)\}", rpc.route.path)


def has_fields(field: FieldDescriptor) -> bool:
    """Whether it is a JSON object. Times and durations are messages too, but written as text."""
    message = field.message_type
    return message is not None and message.file.package != "google.protobuf"


def map_value(field: FieldDescriptor) -> FieldDescriptor | None:
    message = field.message_type
    return message.fields_by_name["value"] if message and message.GetOptions().map_entry else None


def _leaves(message: Descriptor, prefix: str = "") -> Iterator[tuple[str, FieldDescriptor]]:
    for field in message.fields:
        if not has_fields(field):
            yield prefix + field.name, field
        elif field.message_type and not field.is_repeated:
            yield from _leaves(field.message_type, f"{prefix}{field.name}.")


@cache
def query_fields(rpc: Rpc) -> dict[str, FieldDescriptor]:
    if has_json_body(rpc):
        return {}
    elsewhere = (*path_fields(rpc), *(_BODY_FIELDS if rpc.method.client_streaming else ()))
    return {name: field for name, field in _leaves(rpc.method.input_type) if name not in elsewhere}


def _from_query(rpc: Rpc, query: bytes) -> dict[str, Any]:
    try:
        pairs = parse_qsl(query.decode(), True, errors="strict", max_num_fields=_MAX_QUERY_FIELDS)
    except ValueError:
        raise _invalid(
            f"The query must be percent-encoded UTF-8, with at most {_MAX_QUERY_FIELDS} parameters."
        ) from None
    if pairs and has_json_body(rpc):
        raise _invalid("This route takes its fields from a JSON body, not from the query.")
    fields = query_fields(rpc)
    document: dict[str, Any] = {}
    for name, text in pairs:
        if name not in fields:
            raise _unknown("query parameter", name, fields)
        value: str | bool = text
        if fields[name].type == FieldDescriptor.TYPE_BOOL:
            if text.lower() not in _BOOLEANS:
                raise _invalid(f"{name}: write true or false.")
            value = _BOOLEANS[text.lower()]
        *parents, leaf = name.split(".")
        holder = document
        for parent in parents:
            holder = holder.setdefault(parent, {})
        if fields[name].is_repeated:
            holder.setdefault(leaf, []).append(value)
        elif holder.setdefault(leaf, value) != value:
            raise _invalid(f"{name}: give it once.")
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    document = dict(pairs)
    if len(document) < len(pairs):
        raise _invalid("The JSON body gives one key twice.")
    return document


def _from_body(body: bytes) -> Any:
    try:
        document = json.loads(body, object_pairs_hook=_without_repeats) if body.strip() else {}
        # JSON can spell half of a surrogate pair, which nothing further on can hold.
        json.dumps(document, ensure_ascii=False).encode()
        return document
    except UnicodeEncodeError:
        raise _invalid(
            "The body has an escape from \\ud800 to \\udfff without its pair, which is no "
            "character. Send valid Unicode."
        ) from None
    except json.JSONDecodeError as error:
        raise _invalid(f"The body is not JSON: {error}.") from None
    except (ValueError, RecursionError):
        raise _invalid("The body must be JSON in UTF-8, of ordinary depth and numbers.") from None


@cache
def _spellings(message: Descriptor) -> dict[str, FieldDescriptor]:
    return {name: field for field in message.fields for name in (field.name, field.json_name)}


def _check_object(message: Descriptor, document: Any, place: str) -> None:
    """Refuses what protobuf's parser would misread, or would quote in its error."""
    if not isinstance(document, dict):
        raise _invalid(f"{place.rstrip('.') or 'The body'} must be a JSON object.")
    fields = _spellings(message)
    seen = set()
    for name, value in document.items():
        if name not in fields:
            raise _unknown("field", place + name, (place + f.name for f in message.fields))
        field = fields[name]
        if field in seen:
            raise _invalid(f"{place}{field.name}: give it once.")
        seen.add(field)
        if value is None:
            continue
        items: Iterable[Any] = [value]
        if entry := map_value(field):
            if not isinstance(value, dict):
                raise _invalid(f"{place}{name} must be a JSON object.")
            field, items = entry, value.values()
        elif field.is_repeated:
            if not isinstance(value, list):
                raise _invalid(f"{place}{name} must be a JSON array.")
            items = value
        for item in items:
            _check_value(field, item, place + name)


def _check_value(field: FieldDescriptor, value: Any, place: str) -> None:
    if field.message_type and has_fields(field):
        _check_object(field.message_type, value, f"{place}.")
    elif field.type == FieldDescriptor.TYPE_STRING and not isinstance(value, str):
        raise _invalid(f"{place} takes text in quotes.")
    elif field.type == FieldDescriptor.TYPE_BYTES:
        if not isinstance(value, str) or not _BASE64.fullmatch(value):
            raise _invalid(f"{place} must be base64.")
    elif enum := field.enum_type:
        if isinstance(value, str) and value not in enum.values_by_name:
            raise _unknown(f"value of {place}:", value.upper(), enum.values_by_name)
        if not isinstance(value, str) and (
            type(value) is not int or value not in enum.values_by_number
        ):
            raise _invalid(f"{place} takes one of {', '.join(enum.values_by_name)}.")


def parse_request(rpc: Rpc, path: Mapping[str, str], query: bytes, body: bytes) -> Message:
    """`path` holds the route's parameters, still percent-encoded."""
    document = _from_query(rpc, query)
    if has_json_body(rpc):
        document = _from_body(body)
    elif _from_body(body):
        raise _invalid("This route takes its fields from the query, not from a body.")
    message = rpc.method.input_type
    _check_object(message, document, "")
    for name, encoded in path.items():
        text = unquote(encoded)
        for spelling in (name, message.fields_by_name[name].json_name):
            if str(document.pop(spelling, None) or text) != text:
                raise _invalid(f"{name} differs between the path and the body.")
        document[name] = text
    try:
        return json_format.ParseDict(document, rpc.request())
    except (json_format.ParseError, OverflowError) as error:
        raise _invalid(f"{str(error)[:500].rstrip('.')}.") from None
