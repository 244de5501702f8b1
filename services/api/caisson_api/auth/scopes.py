"""Refuses a call that names a scope which does not exist, so that a typo makes no tenant.

A scope exists once it is created, and while it or one below it has keys, secrets or usage.
The vault knows of all but the last.
"""

from typing import Any

import grpc

from caisson_api.clients.channels import AuthenticationStub
from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.model.scopes import requested_scope
from caisson_lib.rpc.caller import current_caller
from caisson_proto.api.v1.audit_pb2 import ReadAuditRequest, SearchAuditRequest
from caisson_proto.api.v1.quota_pb2 import ListUsageRequest
from caisson_proto.api.v1.quota_pb2_grpc import QuotaServiceStub
from caisson_proto.api.v1.scope_pb2 import CreateScopeRequest
from caisson_proto.vault.v1.authentication_pb2 import FindScopeRequest


async def require_scope(
    vault: AuthenticationStub, scheduler: grpc.aio.Channel, request: Any
) -> None:
    if not (named := getattr(request, "scope", "")):
        return
    own = current_caller().scope
    scope = requested_scope(named, own)
    if isinstance(request, CreateScopeRequest) and scope != own:
        scope = scope.rpartition("/")[0]
    if scope == own:
        return
    # A scope's records can be read after it has gone.
    in_audit = isinstance(request, ReadAuditRequest | SearchAuditRequest)
    found = await vault.FindScope(FindScopeRequest(scope=scope, within=own, in_audit=in_audit))
    if found.exists:
        return
    list_usage = QuotaServiceStub(scheduler).ListUsage
    if (await list_usage(ListUsageRequest(scope=scope, page_size=1))).usages:
        return
    hint = f"Did you mean {found.similar}?" if found.similar else "`caisson scope ls` lists them."
    raise CaissonError(
        Reason.NOT_FOUND,
        f"There is no scope {scope}. {hint} To make it, run `caisson scope create {scope}`.",
    )
