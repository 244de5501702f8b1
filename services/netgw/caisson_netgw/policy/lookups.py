"""Which SRV and TXT questions the gateway may put to the worker's resolver.

A question reaches the name servers of its domain, so a name that the guest made up would carry
data there. The gateway asks only for a name that a rule spells out, or for one to which the guest
could send anything unread in any case.
"""

import re
from itertools import islice

from caisson_lib.policy import Decision, Handling, Host
from caisson_lib.policy.addresses import is_local_name
from caisson_lib.policy.rules import allowed_rules, parse_rules
from caisson_netgw.policy.effective import EffectivePolicy
from caisson_netgw.policy.refusal import Refusal

_SERVICE = re.compile(r"(_[^.]+)\._(?:tcp|udp|tls)\.(.+)")
# These may go in front of a name. Any other label is the guest's own text.
_SERVICES = frozenset(
    f"_{name}"
    for name in (
        *("mongodb", "postgresql", "mysql", "mysqlx", "etcd-client", "etcd-client-ssl", "grpclb"),
        *("ldap", "ldaps", "kerberos", "imap", "imaps", "submission", "submissions"),
        *("sip", "sips", "xmpp-client", "xmpps-client", "matrix-fed", "minecraft"),
    )
)
# apt asks for these, and would go to a mirror that no rule names.
_WEB_SERVICES = ("_http", "_https")
_PORTS_TRIED = 16


class Lookups:
    def __init__(self, policy: EffectivePolicy) -> None:
        self.policy = policy
        own, ceilings = policy.rules
        rules = [*allowed_rules(own), *(rule for each in ceilings for rule in each.policy.allow)]
        targets = (rule.target for rule in parse_rules(rules, deny=False))
        self._unread = [each for each in targets if each.opaque or each.everywhere]

    def decide(self, name: Host, *, service: bool) -> Decision | None:
        """Raises `Refusal` if the name is not allowed. None means an empty answer, unasked."""
        policy, host = self.policy, name
        if (
            service
            and name.text not in policy.listed_names
            and (match := _SERVICE.fullmatch(name.text))
        ):
            policy.name(Host(match[2]))
            if match[1] in _WEB_SERVICES:
                return None
            host = Host(match[2]) if match[1] in _SERVICES else name
        decision = policy.name(host)
        if policy.replay:
            return None
        return decision if host.text in policy.listed_names else self._unread_to(host)

    def _unread_to(self, host: Host) -> Decision | None:
        # `*` stands for the internet, and such a name would list the worker's own network.
        private = is_local_name(host)
        ports = dict.fromkeys(each.port or 443 for each in self._unread if each.has_host(host))
        for port in islice(ports, _PORTS_TRIED):
            try:
                decision = self.policy.connection(host, port)
            except Refusal:
                continue
            if decision.handling is Handling.OPAQUE or (
                decision.handling is Handling.TUNNEL and not private
            ):
                return decision
        return None
