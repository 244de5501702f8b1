"""Requests and responses of the test origins.

An origin reads a request as loosely as any real server is known to, so that whatever the gateway
lets through by reading it differently does arrive.
"""

import hashlib
import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote

_KEPT_BYTES = 1024 * 1024
_ABSOLUTE = re.compile(r"https?://([^/]*)")


@dataclass
class Request:
    address: str
    tls: bool
    version: str
    sent_method: str
    target: str
    headers: list[tuple[str, str]]
    body: bytes = b""
    size: int = 0
    digest: object = field(default_factory=hashlib.sha256)

    def add(self, data):
        self.size += len(data)
        self.digest.update(data)
        if self.size <= _KEPT_BYTES:
            self.body += data

    def header(self, name):
        """The last one wins."""
        return {key.strip().lower(): value for key, value in self.headers}.get(name, "")

    @property
    def text(self):
        lines = [f"{self.sent_method} {self.target}", *(f"{k}: {v}" for k, v in self.headers)]
        return "\n".join([*lines, "", self.body[:4096].decode("latin-1")])

    @property
    def site(self):
        absolute = _ABSOLUTE.match(self.target)
        authority = absolute[1] if absolute else self.header("host") or self.header(":authority")
        return authority.rpartition("@")[2].partition(":")[0].lower().rstrip(".")

    @property
    def method(self):
        return (self.header("x-http-method-override") or self.sent_method).upper()

    @property
    def path(self):
        path = self.header("x-original-url") or _ABSOLUTE.sub("", self.target.partition("?")[0])
        path = unquote(unquote(path)).replace("\\", "/")
        return posixpath.normpath(re.sub("/+", "/", re.sub(";[^/]*", "", path)))

    @property
    def query(self):
        return dict(parse_qsl(self.target.partition("?")[2]))


@dataclass
class Response:
    # Bytes have a Content-Length. Each piece of anything else is sent as soon as it is made.
    body: bytes | Iterable[bytes] = b""
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    reason: str = "OK"
    early_hints: dict[str, str] = field(default_factory=dict)
    trailers: dict[str, str] = field(default_factory=dict)

    @property
    def sized(self):
        return isinstance(self.body, bytes)

    @property
    def pieces(self):
        return filter(None, [self.body] if self.sized else self.body)
