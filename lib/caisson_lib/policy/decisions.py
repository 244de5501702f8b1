"""Decides on a DNS name, a connection or a request.

The sandbox's policy and each ceiling above it are layers, and every layer must allow. Within a
layer any deny rule wins, and then any allow rule is enough. An open policy allows all that it
does not deny, and its allow rules are exceptions to its deny rules.

Where a layer has a git rule, its broader rules do not count, as they would undo that rule.
"""

from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from typing import NamedTuple

from caisson_lib.policy.addresses import embedded_address
from caisson_lib.policy.cutoffs import Cutoff
from caisson_lib.policy.error import quoted
from caisson_lib.policy.git_routes import (
    GITHUB_DOMAINS,
    READ_METHODS,
    GitRequest,
    git_request,
    hosts_of,
    may_move_any_ref,
)
from caisson_lib.policy.git_rules import GITHUB, lenient
from caisson_lib.policy.hosts import Address, Host, parse_host
from caisson_lib.policy.paths import AmbiguousPath, Segments, folded, is_below, parse_path
from caisson_lib.policy.registry_routes import registry_request
from caisson_lib.policy.rules import EVERYWHERE, Rule, parse_rules
from caisson_proto.api.v1.policy_pb2 import Policy

# Servers take the method or the path from these in place of the request's own.
OVERRIDE_HEADERS = frozenset(
    spelling
    for name in (
        b"x-http-method",
        b"x-http-method-override",
        b"x-method-override",
        b"x-original-url",
        b"x-rewrite-url",
    )
    for spelling in (name, name.replace(b"-", b"_"))
)


class Handling(Enum):
    """What the gateway does with an allowed connection."""

    INSPECT = "terminate TLS, and decide on each request"
    TUNNEL = "check the SNI, and decrypt only for a secret"
    OPAQUE = "pass the bytes on, with no credentials"


class Decision(NamedTuple):
    allowed: bool
    rule: str  # Empty if no rule covers it.
    reason: str
    handling: Handling = Handling.INSPECT


class DatedRule(NamedTuple):
    cutoff: Cutoff
    rule: str
    owner: str

    def __str__(self) -> str:
        return f"the rule '{self.rule}' in {self.owner}"


class _Entry:
    """A rule with its decision made ahead."""

    __slots__ = (
        "decision",
        "git",
        "methods",
        "narrow",
        "paths",
        "port",
        "rule",
        "target",
        "web_only",
    )

    def __init__(self, rule: Rule, owner: str, *, allow: bool) -> None:
        self.rule = rule
        self.git = rule.git
        self.target = rule.target
        self.port = rule.target.port
        # A deny rule with no port covers every port.
        self.web_only = allow and rule.target.web_only
        self.methods = rule.methods
        self.paths = rule.paths if allow else tuple(map(folded, rule.paths))
        self.narrow = rule.narrow
        handling = Handling.INSPECT
        if rule.target.opaque:
            handling = Handling.OPAQUE
        elif rule.target.everywhere and not rule.narrow:
            handling = Handling.TUNNEL
        self.decision = Decision(
            allow,
            str(rule) if allow else f"deny {rule}",
            f"{'Allowed' if allow else 'Denied'} by the rule '{rule}' in {owner}.",
            handling,
        )

    def has_port(self, port: int) -> bool:
        return port in (80, 443) if self.web_only else self.port in (None, port)

    def has_path(self, path: Segments) -> bool:
        return any(is_below(path, prefix) for prefix in self.paths)

    @property
    def precise(self) -> bool:
        """Whether it spells out a host, methods and paths, and so counts beside a git rule."""
        return bool(self.methods and self.paths) and not (self.target.wildcard or self.rule.profile)

    def has_git_request(self, asked: GitRequest | None) -> bool:
        if not asked or not self.git or (asked.writes and not self.git.push):
            return False
        return not asked.repository or self.git.has_repository(asked.repository)

    def has_precisely(self, method: str, target: str) -> bool:
        """A write must be to the very path, since one below it may merge or move a ref."""
        if method not in self.methods or may_move_any_ref(target):
            return False
        path = parse_path(target)
        return self.has_path(path) if method in READ_METHODS else path in self.paths


class _Index:
    """Finds a host's rules, most specific first, in time that does not grow with the names."""

    def __init__(self, rules: Iterable[Rule], owner: str, *, allow: bool) -> None:
        self._names: dict[str, list[_Entry]] = {}
        self._below: dict[str, list[_Entry]] = {}
        self.networks: list[_Entry] = []
        for rule in rules:
            entry = _Entry(rule, owner, allow=allow)
            if rule.target.network is not None:
                self.networks.append(entry)
            else:
                table = self._below if rule.target.wildcard else self._names
                table.setdefault(rule.target.name, []).append(entry)

    def find(self, host: Host) -> list[_Entry]:
        if host.address is not None:
            return [entry for entry in self.networks if entry.target.has_host(host)]
        name = host.text
        found = self._names.get(name, [])
        while self._below and name:
            name = name.partition(".")[2]
            if name in self._below:
                found = found + self._below[name]
        return found


def ceiling_name(scope: str) -> str:
    return f"the ceiling of scope {scope or '/'}"


class _Layer:
    def __init__(self, policy: Policy, owner: str) -> None:
        self._owner = owner
        allowed, denied = parse_rules(policy.allow, deny=False), parse_rules(policy.deny, deny=True)
        self.allow = _Index(allowed, owner, allow=True)
        self.deny = _Index(denied, owner, allow=False)
        servers = sorted({rule.git.server.name for rule in (*allowed, *denied) if rule.git})
        # The server that each such host belongs to.
        self.git_hosts = {name: server for server in servers for name in hosts_of(server)}
        self.git_hosts.update(zip(servers, servers, strict=True))
        self.cutoffs = [
            (rule.target.name, DatedRule(rule.cutoff, rule.profile, owner))
            for rule in allowed
            if rule.cutoff
        ]

    def allowing(self, host: Host) -> list[_Entry]:
        """The allow rules that count for a host."""
        found = self.allow.find(host)
        if host.text in self.git_hosts:
            return [entry for entry in found if entry.git or entry.precise]
        if GITHUB in self.git_hosts and host.text.endswith(GITHUB_DOMAINS):
            return [entry for entry in found if not entry.target.wildcard]
        return found

    def name(self, host: Host) -> Decision:
        for entry in self.deny.find(host):
            if entry.port is None and not entry.narrow:
                return entry.decision
        allowing = self.allowing(host)
        return allowing[0].decision if allowing else self._uncovered(host, str(host))

    def connection(self, host: Host, port: int) -> Decision:
        denying = [entry for entry in self.deny.find(host) if entry.has_port(port)]
        for entry in denying:
            if not entry.narrow:
                return entry.decision
        allowing = [entry.decision for entry in self.allowing(host) if entry.has_port(port)]
        if not allowing:
            return self._uncovered(host, f"{host}:{port}")
        if denying:
            return allowing[0]._replace(handling=Handling.INSPECT)
        for handling in (Handling.OPAQUE, Handling.TUNNEL):
            for decision in allowing:
                if decision.handling is handling:
                    return decision
        return allowing[0]

    def request(self, host: Host, port: int, tls: bool, method: str, target: str) -> Decision:
        for entry in self.deny.find(host):
            if entry.git or not entry.has_port(port):
                continue
            if not entry.methods or method.upper() in entry.methods:
                try:
                    if not entry.paths or entry.has_path(folded(parse_path(target))):
                        return entry.decision
                except AmbiguousPath as error:
                    return Decision(False, entry.decision.rule, error.message)
        allowing = [
            entry
            for entry in self.allowing(host)
            if entry.has_port(port) and not (entry.web_only and tls != (port == 443))
        ]
        if host.text in self.git_hosts:
            try:
                return self._git_request(allowing, host, port, method, target)
            except AmbiguousPath as error:
                return Decision(False, "", error.message)
        ambiguous = None
        for entry in allowing:
            if not entry.methods or method in entry.methods:
                try:
                    if not entry.paths or entry.has_path(parse_path(target)):
                        return entry.decision
                except AmbiguousPath as error:
                    ambiguous = Decision(False, entry.decision.rule, error.message)
        scheme = "HTTPS" if tls else "HTTP"
        return ambiguous or self._uncovered(host, f"this {scheme} request to {host}:{port}")

    def _git_request(
        self, allowing: list[_Entry], host: Host, port: int, method: str, target: str
    ) -> Decision:
        asked = git_request(self.git_hosts[host.text], host.text, method, target)
        if asked:
            for entry in self._git_denials(host, port, asked.repository):
                if entry.git and not entry.git.push:
                    return entry.decision
        # Git rules first, as the others raise for a path that these can read.
        for entry in sorted(allowing, key=lambda each: not each.git):
            if entry.has_git_request(asked) if entry.git else entry.has_precisely(method, target):
                return entry.decision
        if not asked or not asked.repository:
            return self._uncovered(host, f"this request to {host}:{port}")
        repository = quoted("/".join(asked.repository))
        return self._uncovered(host, f"{'writing to' if asked.writes else 'reading'} {repository}")

    def push(self, host: Host, port: int, repository: Segments, ref: str | None) -> Decision:
        for entry in self._git_denials(host, port, repository):
            if ref and entry.git and entry.git.may_have_ref(ref):
                return entry.decision
        for entry in self.allowing(host):
            git = entry.git if entry.has_port(port) else None
            if git and git.has_repository(repository) and (git.has_ref(ref) if ref else git.push):
                return entry.decision
        return self._uncovered(host, f"pushing {quoted(ref)}" if ref else "writing there")

    def _git_denials(self, host: Host, port: int, repository: Segments) -> Iterator[_Entry]:
        other = lenient(repository)
        for entry in self.deny.find(host):
            if entry.git and entry.has_port(port) and entry.git.may_have_repository(other):
                yield entry

    def _uncovered(self, host: Host, subject: str) -> Decision:
        reason = f"No rule in {self._owner} allows {subject}."
        near = self.allowing(host)
        if len(near) < len(self.allow.find(host)):
            reason += " Beside a git rule, broader rules do not count."
        if near:
            rules = ", ".join(f"'{entry.decision.rule}'" for entry in near[:3])
            reason += f" For this host it has only {rules}{' and more' * (len(near) > 3)}."
        elif host.address is not None:
            reason += " An address needs a CIDR or tcp:// rule."
        return Decision(False, "", reason)


class Egress:
    """A sandbox's policy under its ceilings, which are pairs of scope and policy. Immutable."""

    def __init__(self, policy: Policy, ceilings: Iterable[tuple[str, Policy]] = ()) -> None:
        owner = "the sandbox's policy"
        self._own = _Layer(
            Policy(allow=EVERYWHERE, deny=policy.deny) if policy.open else policy, owner
        )
        self._exceptions = _Layer(Policy(allow=policy.allow), owner) if policy.open else None
        self._ceilings = [_Layer(ceiling, ceiling_name(scope)) for scope, ceiling in ceilings]
        self._layers = list(filter(None, (self._own, self._exceptions, *self._ceilings)))
        self._dated: dict[str, list[DatedRule]] = {}
        for layer in self._layers:
            for name, dated in layer.cutoffs:
                self._dated.setdefault(name, []).append(dated)

    def name(self, host: Host) -> Decision:
        """Whether DNS answers for it: whether some connection to it may be allowed."""
        if host.address is not None:
            return Decision(False, "", f"{host} is an address, not a name.")
        return self._ask(lambda layer: layer.name(host))[0]

    def connection(self, host: Host, port: int) -> Decision:
        decision, *above = self._ask(lambda layer: layer.connection(host, port))
        if host.text in self._dated or any(each.handling is Handling.INSPECT for each in above):
            return decision._replace(handling=Handling.INSPECT)
        return decision

    def request(self, host: Host, port: int, tls: bool, method: str, target: str) -> Decision:
        decision = self._ask(lambda layer: layer.request(host, port, tls, method, target))[0]
        dated = self._dated.get(host.text)
        if decision.allowed and dated and not registry_request(host.text, method, target):
            reason = f"Under {dated[0]}, only indexes and the files that they list are served."
            return Decision(False, dated[0].rule, reason)
        return decision

    def cutoff(self, host: Host, now: float) -> DatedRule | None:
        """The rule that hides the most there, whichever rule allows the request."""
        dated = self._dated.get(host.text, [])
        return min(dated, key=lambda each: each.cutoff.last_second(now), default=None)

    def has_git_rules(self, host: Host) -> bool:
        return any(host.text in layer.git_hosts for layer in self._layers)

    def git_request(self, host: Host, method: str, target: str) -> GitRequest | None:
        """What an allowed request does, if git rules hold for its host."""
        for layer in self._layers:
            server = layer.git_hosts.get(host.text)
            if server and (asked := git_request(server, host.text, method, target)):
                return asked
        return None

    def push(self, host: Host, port: int, repository: Segments, ref: str | None) -> Decision:
        """Whether an allowed request may move a ref or, with none, write something else."""
        decisions = [
            layer.push(host, port, repository, ref)
            for layer in self._layers
            if host.text in layer.git_hosts
        ]
        unlimited = Decision(True, "", "No git rule limits it.")
        return min(decisions, key=lambda decision: decision.allowed, default=unlimited)

    def _ask(self, question: Callable[[_Layer], Decision]) -> list[Decision]:
        """The first refusal alone, or else the policy's own decision and then each ceiling's."""
        own = question(self._own)
        if not own.allowed and self._exceptions and (lifted := question(self._exceptions)).allowed:
            own = lifted
        decisions = [own]
        for ceiling in self._ceilings if own.allowed else ():
            if not (decision := question(ceiling)).allowed:
                return [decision]
            decisions.append(decision)
        return decisions

    def resolved(self, address: Address, port: int, name: Host | None = None) -> Decision:
        """Holds the address that an allowed name led to against the deny rules."""
        host = parse_host(str(address).partition("%")[0])
        for layer in self._denying(port, host, name):
            for entry in layer.deny.find(host):
                if entry.has_port(port):
                    return entry.decision
        if (inner := embedded_address(address)) is not None:
            return self.resolved(inner, port, name)
        return Decision(True, "", f"No rule denies {host}.")

    def unresolved(self, port: int, name: Host) -> Decision:
        """For an allowed name whose address cannot be known, and so might be any denied one."""
        for layer in self._denying(port, name):
            for entry in layer.deny.networks:
                if entry.has_port(port):
                    rule = entry.decision.rule
                    reason = f"The gateway cannot resolve {name}, so it cannot enforce '{rule}'."
                    return Decision(
                        False, rule, f"{reason} Deny by name, or in the upstream proxy."
                    )
        return Decision(True, "", "No rule denies an address.")

    def _denying(self, port: int, *hosts: Host | None) -> Iterable[_Layer]:
        """The layers whose deny rules hold: in an open policy an allow rule lifts its own."""
        excepted = self._exceptions and any(
            entry.has_port(port) and not entry.narrow
            for each in filter(None, hosts)
            for entry in self._exceptions.allow.find(each)
        )
        return self._ceilings if excepted else (self._own, *self._ceilings)

    def narrows(self, host: Host, port: int) -> bool:
        """Whether a request's method or path can change the decision there."""
        if host.text in self._dated:
            return True
        for layer in self._layers:
            allowing = [entry.narrow for entry in layer.allowing(host) if entry.has_port(port)]
            if allowing and all(allowing):
                return True
            if any(entry.narrow and entry.has_port(port) for entry in layer.deny.find(host)):
                return True
        return False
