"""What the calls on secrets, scopes, keys, policies and the audit log return."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, TypeAlias

from caisson_proto.api.v1.policy_pb2 import Policy

Role: TypeAlias = Literal["read", "use", "admin"]
AuditKind: TypeAlias = Literal["dns", "connection", "request", "admin", "dropped"]
AuditOutcome: TypeAlias = Literal["allowed", "denied", "limited", "blocked", "failed"]


@dataclass(frozen=True, kw_only=True)
class Binding:
    hosts: list[str]
    methods: list[str]
    paths: list[str]
    header: str
    in_query: list[str] = field(default_factory=list)
    in_path: list[str] = field(default_factory=list)
    allow_guest_credentials: bool = False
    kind: str = ""
    """Empty for a value that is sent as it is."""
    options: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Secret:
    name: str
    scope: str
    binding: Binding
    rate: str
    budget: int | None
    uses: int
    version: int
    create_time: datetime
    update_time: datetime
    shared: bool
    """Sandboxes of the scopes below its own can use it too."""
    inherited: bool
    """A scope above the key's shares it. Its header, limits, uses and version are not shown."""
    etag: str
    """Pass it to `set`, which then fails if the secret was changed or revoked meanwhile."""
    mint_error: str = ""
    """Why the vault's last try to mint a token failed. Empty if it worked."""


@dataclass(frozen=True, kw_only=True)
class Limit:
    """Bounds the requests that carry a secret, summed over a scope and all that is below it."""

    secret: str = ""
    """Counts only the secret of this name. Empty counts all."""
    per_sandbox: bool = False
    """Counts each sandbox on its own."""
    rate: str = ""
    """Such as `10/min`."""
    budget: int | None = None
    uses: int = 0
    """Set by the server: requests counted since the limit was made or reset."""


@dataclass(frozen=True, kw_only=True)
class Scope:
    path: str
    ceiling: Policy | None
    limits: list[Limit]
    api_rate: str
    update_time: datetime | None


@dataclass(frozen=True, kw_only=True)
class Key:
    id: str
    name: str
    scope: str
    role: Role
    issuer_id: str
    create_time: datetime
    expire_time: datetime | None
    revoke_time: datetime | None


@dataclass(frozen=True, kw_only=True)
class IssuedKey:
    key: Key
    token: str = field(repr=False)
    """The key's text, which the server does not keep."""


@dataclass(frozen=True, kw_only=True)
class RootKeyRotation:
    root_key_id: str
    rewrapped: int


@dataclass(frozen=True, kw_only=True)
class AuditRecord:
    sequence: int
    """Pass it as `after` to go on from here."""
    time: datetime
    kind: AuditKind
    outcome: AuditOutcome
    scope: str
    sandbox_id: str
    worker_id: str
    key_id: str
    action: str
    subject: str
    protocol: str
    host: str
    port: int
    method: str
    path: str
    rule: str
    reason: str
    secrets: list[str]
    trace_id: str
    count: int
    since: datetime | None
    """In a summary of removed records, the time of the first. `until` is that of the last."""
    until: datetime | None


@dataclass(frozen=True, kw_only=True)
class Verification:
    intact: bool
    problem: str
    records: int
    """How many of the records checked are in the key's scope."""
    last_sequence: int
    """Where the check ended. Pass it as `after` to check what follows a problem."""


@dataclass(frozen=True, kw_only=True)
class SecretExplanation:
    name: str
    usable: bool
    reason: str
    missing: bool


@dataclass(frozen=True, kw_only=True)
class Explanation:
    allowed: bool
    rule: str
    """Empty if no rule covers the URL."""
    reason: str
    inspected: bool
    secrets: list[SecretExplanation]


@dataclass(frozen=True, kw_only=True)
class Suggestion:
    policy: Policy
    secrets: list[str]
    notes: list[str]
