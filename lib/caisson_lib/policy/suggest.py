"""The smallest policy that lets a sandbox's recorded traffic through."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from ipaddress import ip_network

from caisson_lib.policy.ceilings import Ceiling
from caisson_lib.policy.error import PolicyError, quoted
from caisson_lib.policy.hosts import Host, parse_host
from caisson_lib.policy.paths import Segments, is_below, parse_path
from caisson_lib.policy.rules import Rule, parse_methods
from caisson_lib.policy.targets import Target
from caisson_proto.api.v1 import audit_pb2 as audit
from caisson_proto.api.v1.advice_pb2 import SuggestPolicyResponse
from caisson_proto.api.v1.policy_pb2 import Policy

MAX_RULES = 1024
# A longer path may have been cut in the log, or outgrow a rule once it is percent-encoded.
_MAX_PATH_LENGTH = 500
# Past this many paths for a method, they give way to their parents.
_MAX_PATHS = 8
_MAX_METHODS = 16
_MAX_NAMED = 10
_WEB_PORTS = {"https": 443, "tls": 443, "http": 80}


@dataclass
class _Paths:
    """Prefixes that cover every path seen: the longest that are still few."""

    depth: int = 32
    prefixes: set[Segments] = field(default_factory=set)

    def add(self, path: Segments) -> None:
        self.prefixes.add(path[: self.depth])
        while len(self.prefixes) > _MAX_PATHS:
            self.depth -= 1
            self.prefixes = {prefix[: self.depth] for prefix in self.prefixes}

    def outermost(self) -> tuple[Segments, ...]:
        kept: list[Segments] = []
        for prefix in sorted(self.prefixes):
            if not kept or not is_below(prefix, kept[-1]):
                kept.append(prefix)
        return () if kept == [()] else tuple(kept)


@dataclass
class _Visits:
    requests: dict[str, _Paths] = field(default_factory=dict)
    unseen_requests: bool = False

    def rules(self, target: Target, hosts_only: bool) -> list[Rule]:
        if hosts_only or target.opaque or self.unseen_requests or not self.requests:
            return [Rule(target)]
        methods: dict[tuple[Segments, ...], set[str]] = {}
        for method, paths in sorted(self.requests.items()):
            methods.setdefault(paths.outermost(), set()).add(method)
        return [Rule(target, frozenset(names), paths) for paths, names in methods.items()]


class Traffic:
    """Sums up one sandbox's audit records, in bounded memory."""

    def __init__(self) -> None:
        self._targets: dict[Target, _Visits] = {}
        self._looked_up: set[str] = set()
        self._refused: set[str] = set()
        self._blocked: set[str] = set()
        self._secrets: set[str] = set()
        self._incomplete = False

    def add(self, record: audit.AuditRecord) -> None:
        if record.kind == audit.AUDIT_KIND_DROPPED:
            self._incomplete = True
        if record.kind in (audit.AUDIT_KIND_ADMIN, audit.AUDIT_KIND_DROPPED) or not record.host:
            return
        try:
            host = parse_host(record.host)
        except PolicyError:
            return
        if record.outcome == audit.AUDIT_OUTCOME_BLOCKED:
            self._remember(self._blocked, host.text)
            return
        if record.kind == audit.AUDIT_KIND_DNS:
            # Reverse and service look-ups are a resolver's own business.
            if host.address or host.text.endswith(".arpa") or host.text.startswith("_"):
                return
            self._remember(self._looked_up, host.text)
        elif 0 < record.port < 65536:
            self._visit(_target(host, record), record)
        if record.outcome == audit.AUDIT_OUTCOME_DENIED:
            self._remember(self._refused, host.text)
        else:
            self._secrets.update(record.secrets)

    def _remember(self, names: set[str], name: str) -> None:
        if len(names) < MAX_RULES or name in names:
            names.add(name)
        else:
            self._incomplete = True

    def _visit(self, target: Target, record: audit.AuditRecord) -> None:
        if target not in self._targets and len(self._targets) >= MAX_RULES:
            self._incomplete = True
            return
        visits = self._targets.setdefault(target, _Visits())
        if record.kind != audit.AUDIT_KIND_REQUEST:
            visits.unseen_requests |= record.outcome == audit.AUDIT_OUTCOME_ALLOWED
        elif _fits_a_rule(record.method) and len(visits.requests) < _MAX_METHODS:
            visits.requests.setdefault(record.method, _Paths()).add(_prefix(record.path))
        else:
            visits.unseen_requests = True

    def suggest(
        self, ceilings: Iterable[tuple[str, Policy]] = (), *, hosts_only: bool = False
    ) -> SuggestPolicyResponse:
        rules = [
            rule
            for target, visits in self._targets.items()
            for rule in visits.rules(target, hosts_only)
        ]
        guessed = self._looked_up - {target.name for target in self._targets}
        rules += [Rule(Target(name)) for name in guessed]
        limits = [Ceiling(scope, policy) for scope, policy in ceilings]
        fitting, over = [], set()
        for rule in sorted(rules, key=str):
            if any(limit.objection(rule) for limit in limits):
                over.add(str(rule))
            else:
                fitting.append(rule)
        notes = [
            note.format(_some(names))
            for names, note in (
                (self._refused, "Refused in this run, so check that you trust them: {}."),
                (guessed, "Seen only in DNS, so taken for HTTP(S) on the usual ports: {}."),
                (over, "Left out, since a ceiling does not allow them: {}."),
                (self._blocked, "Left out: traffic that no policy could allow, to {}."),
            )
            if names
        ]
        if self._refused:
            notes.append("The job may need more once it gets further. Run it and ask again.")
        if self._incomplete or len(fitting) > MAX_RULES:
            notes.append("Some traffic was dropped or is not counted here.")
        if not rules:
            notes.append("The sandbox has no recorded traffic that a policy could allow.")
        return SuggestPolicyResponse(
            policy=Policy(allow=[rule.to_proto() for rule in fitting[:MAX_RULES]]),
            secrets=sorted(self._secrets),
            notes=notes,
        )


def _target(host: Host, record: audit.AuditRecord) -> Target:
    if host.address is not None:
        return Target(network=ip_network(host.address), port=record.port, opaque=True)
    # A connection that was refused before its first byte is known only by its port.
    unknown = record.protocol in ("", "tcp") and record.outcome != audit.AUDIT_OUTCOME_ALLOWED
    if _WEB_PORTS.get(record.protocol) == record.port or (unknown and record.port in (80, 443)):
        return Target(host.text)
    return Target(host.text, port=record.port, opaque=record.protocol not in _WEB_PORTS)


def _fits_a_rule(method: str) -> bool:
    try:
        return parse_methods([method]) == {method}
    except PolicyError:
        return False


def _prefix(path: str) -> Segments:
    """The longest prefix that a rule can name and that lets the path through."""
    try:
        return parse_path(path) if len(path) < _MAX_PATH_LENGTH else ()
    except PolicyError:
        return ()


def _some(names: set[str]) -> str:
    shown = ", ".join(quoted(name)[1:-1] for name in sorted(names)[:_MAX_NAMED])
    return shown + (f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else "")
