"""Requests and responses as both versions of HTTP share them."""

import base64
import binascii
from collections.abc import Iterable
from typing import Protocol

# The name in lower case, the value, and the HTTP/1.1 line as it came, to pass on unchanged.
Field = tuple[bytes, bytes, bytes]

HOP_BY_HOP = frozenset(
    {b"connection", b"keep-alive", b"proxy-connection", b"transfer-encoding", b"upgrade"}
)


def field(name: bytes, value: bytes) -> Field:
    return name.lower(), value, b"%s: %s\r\n" % (name, value)


def lines(fields: Iterable[Field]) -> bytes:
    return b"".join([line for _, _, line in fields])


def basic_login(authorization: bytes | None) -> bytes:
    """Nothing unless the header holds Basic credentials."""
    if not authorization or authorization[:6].lower() != b"basic ":
        return b""
    try:
        return base64.b64decode(authorization[6:].lstrip(), validate=True)
    except binascii.Error:
        return b""


class Head:
    __slots__ = ("fields", "has_body", "length", "values", "version")

    def __init__(self, version: bytes, fields: list[Field]) -> None:
        self.version = version
        self.has_body = False
        # Of the body, when it is known ahead.
        self.length: int | None = None
        self.set_fields(fields)

    def set_fields(self, fields: list[Field]) -> None:
        self.fields = fields
        # By name, with repeats joined by commas.
        self.values = {name: value for name, value, _ in fields}
        if len(self.values) < len(fields):
            repeats: dict[bytes, list[bytes]] = {}
            for name, value, _ in fields:
                repeats.setdefault(name, []).append(value)
            self.values = {name: b", ".join(values) for name, values in repeats.items()}

    def tokens(self, name: bytes) -> list[bytes]:
        if name not in self.values:
            return []
        items = (item.strip(b" \t") for item in self.values[name].lower().split(b","))
        return [item for item in items if item]

    def drop(self, *names: bytes) -> None:
        if not self.values.keys().isdisjoint(names):
            self.set_fields([each for each in self.fields if each[0] not in names])

    def put(self, name: bytes, value: bytes) -> None:
        """Replaces any fields of that name, where the first of them stood."""
        new = field(name, value)
        named = [at for at, each in enumerate(self.fields) if each[0] == new[0]]
        if len(named) != 1 or self.fields[named[0]][1] != value:
            fields = [each for each in self.fields if each[0] != new[0]]
            fields.insert(named[0] if named else len(fields), new)
            self.set_fields(fields)

    def set_length(self, length: int | None) -> None:
        if length != self.length:
            self.length = length
            if length is None:
                self.drop(b"content-length")
            else:
                self.drop(b"transfer-encoding")
                self.put(b"Content-Length", b"%d" % length)

    @property
    def keeps_alive(self) -> bool:
        options = self.tokens(b"connection")
        return b"close" not in options and (self.version != b"1.0" or b"keep-alive" in options)


class HttpRequest(Head):
    """An HTTP/2 `:authority` is kept as the Host field."""

    __slots__ = ("method", "target")

    def __init__(self, method: bytes, target: bytes, version: bytes, fields: list[Field]) -> None:
        super().__init__(version, fields)
        self.method = method
        self.target = target

    def with_fields(self, fields: list[Field]) -> "HttpRequest":
        copy = HttpRequest(self.method, self.target, self.version, fields)
        copy.has_body, copy.length = self.has_body, self.length
        return copy


class HttpResponse(Head):
    __slots__ = ("ends_by_closing", "reason", "status")

    def __init__(self, status: int, reason: bytes, version: bytes, fields: list[Field]) -> None:
        super().__init__(version, fields)
        self.status = status
        # All that follows the status on its line, with the space.
        self.reason = reason
        # As the host sent it. Then a body that was cut short looks whole.
        self.ends_by_closing = False

    def may_have_body(self, method: bytes) -> bool:
        return method != b"HEAD" and self.status >= 200 and self.status not in (204, 304)


class Body(Protocol):
    @property
    def ready(self) -> bool:
        """Whether `read` will answer without waiting for the peer."""

    @property
    def trailers(self) -> list[Field]:
        """Known once `read` has returned nothing."""

    async def read(self) -> bytes: ...


class Side(Body, Protocol):
    """One peer's half of one exchange. A head that is sent waits for the next write or flush."""

    def flush(self) -> None: ...

    async def drain(self) -> None:
        """Flushes, and waits until the peer has taken it."""

    async def write(self, data: bytes) -> None: ...

    async def finish(self, trailers: list[Field]) -> None: ...


class GuestSide(Side, Protocol):
    @property
    def answered(self) -> bool:
        """Whether the final response has begun."""

    @property
    def reusable(self) -> bool:
        """Whether another request can follow, once this one's body has been read."""

    def respond(self, response: HttpResponse) -> None: ...


class OriginSide(Side, Protocol):
    def send(self, request: HttpRequest) -> None: ...

    async def response(self) -> HttpResponse:
        """The next head, which may be an interim one."""

    def interrupt(self, error: Exception) -> None:
        """Makes whoever waits for the response raise."""
