"""Turns messages into HTTP requests, and replies into messages. No I/O."""

import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

from google.protobuf import json_format
from google.protobuf.message import Message

from caisson import errors
from caisson_proto.api.v1 import route_pb2

Reply = TypeVar("Reply", bound=Message)

MAX_EVENT_BYTES = 32 << 20


@dataclass(frozen=True)
class HttpRequest:
    method: str
    target: str
    body: bytes | None


def route_of(request: Message) -> route_pb2.Route:
    return _route(request.DESCRIPTOR)


@functools.cache
def _route(descriptor: Any) -> route_pb2.Route:
    for service in descriptor.file.services_by_name.values():
        for method in service.methods:
            if method.input_type is descriptor:
                route: route_pb2.Route = method.GetOptions().Extensions[route_pb2.route]
                return route
    raise LookupError(f"no RPC takes {descriptor.full_name}")


def encode(request: Message) -> HttpRequest:
    route = route_of(request)
    fields = json_format.MessageToDict(request, preserving_proto_field_name=True)
    path = "/".join(
        _segment(part[1:-1], fields) if part.startswith("{") else part
        for part in route.path.split("/")
    )
    if route.raw_body or route.method in ("GET", "DELETE"):
        query = urlencode(list(_flatten(fields)), quote_via=quote)
        return HttpRequest(route.method, f"{path}?{query}" if query else path, None)
    return HttpRequest(route.method, path, json.dumps(fields, ensure_ascii=False).encode())


def _segment(name: str, fields: dict[str, Any]) -> str:
    value = str(fields.pop(name, ""))
    # In a URL, these would name another route.
    if value in ("", ".", ".."):
        raise errors.InvalidArgumentError(f"{value!r} is not a valid {name.replace('_', ' ')}.")
    return quote(value, safe="")


def _flatten(value: object, name: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flatten(item, f"{name}.{key}" if name else key)
    elif isinstance(value, list):
        for item in value:
            yield from _flatten(item, name)
    else:
        yield name, value if isinstance(value, str) else json.dumps(value)


def decode(body: bytes, reply_type: type[Reply]) -> Reply:
    try:
        return json_format.ParseDict(json.loads(body), reply_type(), ignore_unknown_fields=True)
    except (ValueError, TypeError, json_format.ParseError) as error:
        raise errors.InternalError(
            "The server's reply is not Caisson's. Check CAISSON_URL."
        ) from error


def decode_error(status: int, body: bytes, trace_id: str) -> errors.CaissonError:
    try:
        error = json.loads(body)
        raised = errors.from_reason(str(error["reason"]), str(error["message"]), trace_id)
        raised.retry_after = int(error.get("retry_after_seconds", 0))
        return raised
    except (ValueError, KeyError, TypeError):
        if status in (502, 503, 504):
            return errors.UnavailableError(f"A proxy could not reach Caisson (HTTP {status}).")
        return errors.InternalError(
            f"The server's reply (HTTP {status}) is not Caisson's. Check CAISSON_URL."
        )


class EventParser:
    """Splits a stream of server-sent events into pairs of name and data."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._name = b""
        self._data = bytearray()

    def feed(self, chunk: bytes) -> Iterator[tuple[bytes, bytes]]:
        *ended, rest = chunk.split(b"\n")
        for piece in ended:
            line = (bytes(self._line) + piece).removesuffix(b"\r")
            self._line.clear()
            field, _, value = line.partition(b":")
            if field == b"data":
                self._data += value.removeprefix(b" ") + b"\n"
            elif field == b"event":
                self._name = value.strip()
            elif not line:
                name, data = self._name, bytes(self._data)
                self._name = b""
                self._data.clear()
                if data:
                    yield name, data[:-1]
        self._line += rest
        if len(self._line) + len(self._data) > MAX_EVENT_BYTES:
            raise errors.LimitExceededError("The server sent an event of over 32 MiB.")
