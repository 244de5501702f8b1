"""What a sandbox may reach, and where a secret may go. Pure: no I/O and no clock."""

from caisson_lib.policy.addresses import vet_address
from caisson_lib.policy.bindings import SecretBinding
from caisson_lib.policy.ceilings import check_ceiling
from caisson_lib.policy.decisions import OVERRIDE_HEADERS, Decision, Egress, Handling
from caisson_lib.policy.error import PolicyError
from caisson_lib.policy.hosts import Host, parse_authority, parse_host
from caisson_lib.policy.rules import normalise_policy

__all__ = [
    "OVERRIDE_HEADERS",
    "Decision",
    "Egress",
    "Handling",
    "Host",
    "PolicyError",
    "SecretBinding",
    "check_ceiling",
    "normalise_policy",
    "parse_authority",
    "parse_host",
    "vet_address",
]
