"""A secret as one sandbox holds it."""

import re
from typing import NamedTuple
from urllib.parse import quote_from_bytes, urlsplit

from caisson_lib.policy import Host, SecretBinding, parse_authority
from caisson_lib.policy.targets import parse_target
from caisson_proto.vault.v1.gateway_pb2 import GrantedSecret

PLACEHOLDER_PREFIX = b"caisson_placeholder_"
PLACEHOLDER_SIZE = len(PLACEHOLDER_PREFIX) + 32
PLACEHOLDER = re.compile(PLACEHOLDER_PREFIX + rb"[0-9a-f]{32}")


class Endpoint(NamedTuple):
    host: Host
    port: int
    path: bytes


class Secret:
    def __init__(self, granted: GrantedSecret, placeholder: str) -> None:
        self.name = granted.name
        self.value = granted.value
        self.revision = granted.revision
        # Of its scope. Whoever set a secret may not know those nearer the root.
        self.depth = granted.scope_depth
        self.placeholder = placeholder.encode()
        self.readable = granted.readable
        self.binding = SecretBinding(granted.binding)
        self.aws_key = granted.aws_key if granted.HasField("aws_key") else None
        self.minted = granted.minted if granted.HasField("minted") else None
        # A host has answered 401 to this minted token.
        self.rejected = False
        self.token_endpoint = _endpoint(granted.minted.token_url)
        self._targets = [parse_target(host) for host in granted.binding.hosts]
        # All that may know the value.
        self.hosts = tuple(granted.binding.hosts)
        if self.token_endpoint:
            self.hosts += (self.token_endpoint.host.text,)

    def is_sent_to(self, host: Host) -> bool:
        """On any port."""
        return any(target.has_host(host) for target in self._targets)

    def is_bound_to(self, host: Host) -> bool:
        """Whether the host may know the value, as a token server does too."""
        endpoint = self.token_endpoint
        return self.is_sent_to(host) or (endpoint is not None and endpoint.host == host)

    def judged(self, target: str) -> str:
        """The target as the binding's paths spell it: with `{}` for a value in the path."""
        return target.replace(self.placeholder.decode(), "{}") if self.binding.in_path else target

    def is_due(self, now: float) -> bool:
        """Whether the vault should be asked for a new token before this one is used."""
        return self.minted is not None and (self.rejected or now >= self.minted.renew_time)

    @property
    def path_value(self) -> bytes:
        """A webhook's value spans segments, and a Telegram bot's has a colon."""
        return quote_from_bytes(self.value, "/:@").encode()

    @property
    def query_value(self) -> bytes:
        return quote_from_bytes(self.value, "").encode()

    @property
    def hidden(self) -> list[tuple[bytes, bytes, int]]:
        """What no response may show, each with what replaces it and its depth."""
        forms = {b"": self.value}
        if key := self.aws_key:
            # Not the key's id: it is no secret, and objects such as logs hold it.
            forms = {b"": key.secret.encode(), b"_session": key.session_token.encode()}
        elif self.minted:
            forms = {b"_previous": self.minted.previous, b"": self.value}
        # A redirect can quote the whole URL, and so escapes these once more.
        if self.binding.in_path and self.path_value != self.value:
            forms = {b"_in_path": self.path_value, **forms}
        if self.binding.in_query and self.query_value != self.value:
            forms = {b"_in_query": self.query_value, **forms}
        shown = [(value, self.placeholder + suffix, self.depth) for suffix, value in forms.items()]
        return [] if self.readable else [each for each in shown if each[0]]


def _endpoint(url: str) -> Endpoint | None:
    if not url:
        return None
    parts = urlsplit(url)
    return Endpoint(*parse_authority(parts.netloc, 443), parts.path.encode() or b"/")
