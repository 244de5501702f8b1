"""All that one sandbox may do at one moment: its grant, ceilings and secrets. Immutable."""

from collections.abc import Sequence

from caisson_lib.policy import Decision, Egress, Handling, Host
from caisson_lib.policy.decisions import DatedRule
from caisson_lib.policy.git_routes import GitRequest
from caisson_lib.policy.hosts import Address
from caisson_lib.policy.paths import Segments
from caisson_lib.policy.rules import allowed_rules, parse_rules
from caisson_netgw.policy.refusal import denied, vault_unavailable
from caisson_netgw.policy.secret import Secret
from caisson_proto.vault.v1.gateway_pb2 import GetRightsResponse
from caisson_proto.vault.v1.grant_pb2 import Grant


class EffectivePolicy:
    """Each check returns the decision that allows, or raises `Refusal`.

    Until the vault has answered, the ceilings are unknown, so nothing is allowed.
    """

    def __init__(self, grant: Grant, answer: GetRightsResponse | None) -> None:
        allowed = allowed_rules(grant.policy)
        self.known = answer is not None or not allowed
        # Names of recordings, or empty.
        self.record, self.replay = grant.policy.record, grant.policy.replay
        answer = answer or GetRightsResponse()
        # Equal in two policies that differ at most in their secrets.
        self.rules = grant.policy, list(answer.ceilings)
        self._egress = Egress(grant.policy, [(c.scope, c.policy) for c in answer.ceilings])
        self.secrets: Sequence[Secret] = [
            Secret(granted, placeholder)
            for granted in answer.secrets
            if (placeholder := granted.placeholder or grant.placeholders.get(granted.name))
        ]
        # Placeholders with no value behind them, by name.
        self.revoked = {
            name: placeholder.encode()
            for name, placeholder in grant.placeholders.items()
            if all(secret.name != name for secret in self.secrets)
        }
        targets = [rule.target for rule in parse_rules(allowed, deny=False)]
        self.listed_names = {t.name for t in targets if t.name and not t.wildcard}
        # Whether a connection that names no host can be for a name that no rule spells out.
        self.tunnels_by_wildcard = any(t.everywhere or (t.wildcard and t.opaque) for t in targets)

    def name(self, host: Host) -> Decision:
        return self._enforce(self._egress.name(host))

    def connection(self, host: Host, port: int) -> Decision:
        return self._enforce(self._egress.connection(host, port))

    def request(self, host: Host, port: int, tls: bool, method: str, target: str) -> Decision:
        return self._enforce(self._egress.request(host, port, tls, method, target))

    def has_git_rules(self, host: Host) -> bool:
        return self._egress.has_git_rules(host)

    def git_request(self, host: Host, method: str, target: str) -> GitRequest | None:
        return self._egress.git_request(host, method, target)

    def push(self, host: Host, port: int, repository: Segments, ref: str | None) -> Decision:
        return self._enforce(self._egress.push(host, port, repository, ref))

    def cutoff(self, host: Host, now: float) -> DatedRule | None:
        return self._egress.cutoff(host, now)

    def resolved(self, address: Address | None, port: int, name: Host) -> Decision:
        """With no address, the name is left to the upstream proxy to resolve."""
        if address is None:
            return self._enforce(self._egress.unresolved(port, name))
        return self._enforce(self._egress.resolved(address, port, name))

    def handling(self, host: Host, port: int) -> Handling | None:
        """None if the connection is not allowed."""
        decision = self._egress.connection(host, port)
        if not decision.allowed or not self.known:
            return None
        if decision.handling is Handling.TUNNEL and (self.record or self.replay):
            return Handling.INSPECT
        if decision.handling is Handling.TUNNEL and any(
            secret.binding.covers_host(host, port) or (port == 443 and secret.is_bound_to(host))
            for secret in self.secrets
        ):
            return Handling.INSPECT
        return decision.handling

    def narrows(self, host: Host, port: int) -> bool:
        """Whether a rule or a secret there depends on the method or the path."""
        return self._egress.narrows(host, port) or any(
            secret.binding.narrows and secret.binding.covers_host(host, port)
            for secret in self.secrets
        )

    def _enforce(self, decision: Decision) -> Decision:
        if not decision.allowed:
            raise denied(decision.reason, decision.rule)
        if not self.known:
            raise vault_unavailable()
        return decision
