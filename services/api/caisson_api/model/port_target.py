"""Whether a request is for a sandbox's port, and which."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from caisson_lib.base.errors import CaissonError, Reason

_SANDBOX_ID = "[a-z0-9]{1,40}"
_PORT = "[1-9][0-9]{0,4}"
_LABEL = re.compile(f"({_PORT})-({_SANDBOX_ID})")
_ROUTING_HEADERS = (
    ("caisson-sandbox-id", "caisson-sandbox-port"),
    ("e2b-sandbox-id", "e2b-sandbox-port"),
)
# E2B's commands and files, and its code interpreter. The api answers for these itself.
RESERVED_PORTS = (49983, 49999)


class PortTarget(NamedTuple):
    sandbox_id: str
    port: int
    # It has an origin of its own. Otherwise it came by the routing headers, on the api's.
    by_name: bool = True

    @property
    def label(self) -> str:
        return f"{self.port}-{self.sandbox_id}"


def target_of(headers: Mapping[str, str], domain: str) -> PortTarget | None:
    """A host name wins over the headers, so that nothing else is ever served under it."""
    label, _, parent = headers.get("host", "").lower().partition(":")[0].partition(".")
    if parent.removesuffix(".") == domain and (named := _LABEL.fullmatch(label)):
        return _target(named[2], named[1], by_name=True)
    for id_header, port_header in _ROUTING_HEADERS:
        if port_header in headers:
            return _target(headers.get(id_header, ""), headers[port_header], by_name=False)
    return None


def _target(sandbox_id: str, port: str, by_name: bool) -> PortTarget | None:
    if not re.fullmatch(_PORT, port) or int(port) > 65535:
        raise CaissonError(Reason.INVALID_ARGUMENT, "A sandbox's port is from 1 to 65535.")
    if int(port) in RESERVED_PORTS:
        return None
    if not re.fullmatch(_SANDBOX_ID, sandbox_id):
        raise CaissonError(
            Reason.INVALID_ARGUMENT, "Send the sandbox's id as Caisson-Sandbox-Id, beside its port."
        )
    return PortTarget(sandbox_id, int(port), by_name)
