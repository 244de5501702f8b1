"""What a caller may do, and which calls are spared a rate or a wait for the vault."""

from typing import Any

from caisson_api.model.rpcs import Rpc
from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1.caller_pb2 import Caller
from caisson_proto.api.v1.route_pb2 import ROLE_ADMIN, ROLE_USE, Role

# All tenants share the workers, whose load and pools would tell one about the others. Tenants'
# data keys, and the store, are the operator's to manage.
_ROOT_SERVICES = (
    "WorkerService",
    "TenantService",
    "StoreService",
)
# The role from which a call counts against no rate. A rate that is used up must neither keep an
# admin from revoking a leaked key, nor end the sandboxes of clients that are alive.
RATE_EXEMPT_FROM = {"ListKeys": ROLE_ADMIN, "RevokeKey": ROLE_ADMIN, "RenewLease": ROLE_USE}


def require_role(caller: Caller, rpc: Rpc) -> None:
    if caller.scope and rpc.method.containing_service.name in _ROOT_SERVICES:
        raise CaissonError(
            Reason.PERMISSION_DENIED,
            f"This call needs a key of the root scope, and this key belongs to {caller.scope!r}.",
        )
    if caller.role < (needed := rpc.route.role):
        has, needs = (Role.Name(r).removeprefix("ROLE_").lower() for r in (caller.role, needed))
        raise CaissonError(
            Reason.PERMISSION_DENIED,
            f"This call needs a key with the role {needs}, and this key has the role {has}.",
        )


def authorize(caller: Caller, rpc: Rpc, request: Any) -> None:
    require_role(caller, rpc)
    takes_token = _is_inside(rpc) or rpc.method.name == "GetSandboxMetrics"
    if caller.sandbox_id and not (takes_token and request.sandbox_id == caller.sandbox_id):
        raise CaissonError(
            Reason.PERMISSION_DENIED,
            "A sandbox's token works only inside that sandbox. This call needs an API key.",
        )


def accepts_stale_key(rpc: Rpc) -> bool:
    """Only work in sandboxes may rest on an old answer. Other calls wait for the vault."""
    return rpc.backend == "api" or _is_inside(rpc)


def _is_inside(rpc: Rpc) -> bool:
    """Whether it is work in one sandbox, or the reading of its record that comes first."""
    return rpc.backend == "vmm" or rpc.method.name == "GetSandbox"
