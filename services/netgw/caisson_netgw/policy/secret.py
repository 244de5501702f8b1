"""A secret as one sandbox holds it."""

from caisson_lib.policy import Host, SecretBinding
from caisson_lib.policy.targets import parse_target
from caisson_proto.vault.v1.gateway_pb2 import GrantedSecret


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
        self.hosts = tuple(granted.binding.hosts)
        self._targets = [parse_target(host) for host in self.hosts]

    def is_bound_to(self, host: Host) -> bool:
        """On any port."""
        return any(target.has_host(host) for target in self._targets)
