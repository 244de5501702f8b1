"""Where a secret may be sent."""

import re

from caisson_lib.policy.decisions import OVERRIDE_HEADERS
from caisson_lib.policy.error import PolicyError, quoted
from caisson_lib.policy.hosts import Host
from caisson_lib.policy.paths import AmbiguousPath, format_path, is_below, parse_path
from caisson_lib.policy.profiles import PROFILES
from caisson_lib.policy.rules import parse_methods, parse_prefixes
from caisson_lib.policy.targets import Target, parse_target
from caisson_proto.api.v1.secret_pb2 import Binding

_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_STEERING = {
    *("connection", "content-length", "expect", "host", "keep-alive", "proxy-connection"),
    *("te", "trailer", "transfer-encoding", "upgrade"),
    # The gateway sets these so that it can search the response.
    *("accept-encoding", "range", "request-range", "sec-websocket-extensions"),
    *(name.decode() for name in OVERRIDE_HEADERS),
}
# A server answers TRACE with the request itself.
_ECHOING = frozenset({"TRACE", "TRACK"})
_PARAMETER = re.compile(r"[A-Za-z0-9_.~-]{1,128}")
_PATH_TEMPLATE = re.compile(r"((?:/[A-Za-z0-9_~@:=-][A-Za-z0-9._~@:=-]*){0,16}/?)\{\}/?")


class SecretBinding:
    """The caller sees to it that the connection is verified TLS."""

    def __init__(self, binding: Binding) -> None:
        if not binding.hosts:
            raise PolicyError("A secret needs a host to be sent to, such as api.example.com.")
        self._targets = tuple(dict.fromkeys(map(_parse_bound_host, binding.hosts)))
        self._methods = parse_methods(binding.methods)
        self._paths = parse_prefixes(binding.paths)
        self.narrows = bool(self._methods or self._paths or binding.in_path)
        self.has_paths = bool(self._paths)
        # The name, and what goes before and after the value.
        self.header = _parse_header(binding.header) if binding.header.strip() else None
        self.in_query = tuple(dict.fromkeys(map(_parse_parameter, binding.in_query)))
        # What goes before the value.
        self.in_path = tuple(dict.fromkeys(map(_parse_path_template, binding.in_path)))
        self.allows_guest_credentials = binding.allow_guest_credentials
        self.kind = binding.kind.strip().lower()
        self.options = dict(binding.options)

    def covers_host(self, host: Host, port: int) -> bool:
        return any((t.port or 443) == port and t.has_host(host) for t in self._targets)

    def covers(self, host: Host, port: int, method: str, target: str) -> bool:
        return self.objection(host, port, method, target) is None

    def objection(self, host: Host, port: int, method: str, target: str) -> str | None:
        """Why the request may not carry the secret, if it may not."""
        if not self.covers_host(host, port):
            return f"It is not bound to {host}:{port}."
        if method.upper() in _ECHOING or (self._methods and method not in self._methods):
            return "It is not bound to this method."
        if self._paths:
            try:
                path = parse_path(target)
            except AmbiguousPath as error:
                return error.message
            if not any(is_below(path, prefix) for prefix in self._paths):
                return "It is not bound to this path."
        return None

    def to_proto(self) -> Binding:
        """The same binding in its one spelling."""
        return Binding(
            hosts=map(str, self._targets),
            methods=sorted(self._methods),
            paths=map(format_path, self._paths),
            header="{}: {}{{}}{}".format(*self.header) if self.header else "",
            in_query=self.in_query,
            in_path=[f"{start}{{}}" for start in self.in_path],
            allow_guest_credentials=self.allows_guest_credentials,
            kind=self.kind,
            options=self.options,
        )


def steers_request(header: str) -> bool:
    """Whether setting it, after the gateway has judged a request, could make it another request."""
    return header.lower().replace("_", "-") in _STEERING


def _parse_bound_host(text: str) -> Target:
    if profile := PROFILES.get(text.strip().lower()):
        raise PolicyError(f"A secret is bound to hosts, not a profile. Try {profile[0].host}.")
    if text.strip().lower().startswith(("http://", "ws://")):
        raise PolicyError("A secret is never sent over plain HTTP. Bind it to an HTTPS host.")
    target = parse_target(text)
    if target.opaque or (target.wildcard and "." not in target.name):
        raise PolicyError(
            f"A secret cannot be bound to {target}. Name an HTTPS host, such as api.example.com, "
            "api.example.com:8443 or *.example.com."
        )
    return target


def _parse_parameter(text: str) -> str:
    if not _PARAMETER.fullmatch(name := text.strip().removeprefix("?").removesuffix("=")):
        # Here and below the text is not repeated, as it may hold the value itself.
        raise PolicyError("Give only the name of the query parameter, such as key.")
    return name


def _parse_path_template(text: str) -> str:
    template = text.strip()
    match = _PATH_TEMPLATE.fullmatch(template) if len(template) <= 512 else None
    if not (match and match[1]):
        raise PolicyError(
            "Write the start of the path, ending in {} where the value goes, such as '/bot{}'."
        )
    return match[1]


def _parse_header(text: str) -> tuple[str, str, str]:
    name, colon, template = (part.strip() for part in text.partition(":"))
    prefix, marker, suffix = (template if colon else "{}").partition("{}")
    plain = text.isascii() and text.strip().isprintable()
    if not (plain and marker and _HEADER_NAME.fullmatch(name)) or "{}" in suffix:
        raise PolicyError(
            "Write the header as a name, or with one {} where the value goes, such as "
            "'Authorization: Bearer {}'."
        )
    if steers_request(name):
        raise PolicyError(f"A secret cannot go in {quoted(name)}, which steers the request.")
    return name, prefix, suffix
