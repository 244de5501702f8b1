"""Calls to the vault. A sandbox with no policy and no secret needs no grant."""

from collections.abc import Mapping
from dataclasses import replace

import grpc

from caisson_proto.vault.v1 import data_key_pb2
from caisson_proto.vault.v1 import grant_pb2 as pb
from caisson_proto.vault.v1.data_key_pb2_grpc import DataKeyServiceStub
from caisson_proto.vault.v1.grant_pb2_grpc import GrantServiceStub
from caisson_proto.vault.v1.membership_pb2 import DismissRequest
from caisson_proto.vault.v1.membership_pb2_grpc import MembershipServiceStub
from caisson_scheduler.model.records import Sandbox


class VaultClient:
    def __init__(self, channel: grpc.aio.Channel) -> None:
        self._stub = GrantServiceStub(channel)
        self._keys = DataKeyServiceStub(channel)
        self._members = MembershipServiceStub(channel)

    async def issue_grant(
        self, sandbox: Sandbox, inherited: Mapping[str, str] | None = None
    ) -> Sandbox:
        """Records the sandbox's policy and worker, and returns it with its grant."""
        if not sandbox.in_vault:
            return sandbox
        request = pb.IssueGrantRequest(
            sandbox_id=sandbox.id,
            scope=sandbox.scope,
            worker_id=sandbox.worker_id or "",
            policy=sandbox.policy,
            secrets=sandbox.secrets,
            inherited_placeholders={**sandbox.grant.placeholders, **(inherited or {})},
            parent_id=sandbox.parent_id,
        )
        return replace(sandbox, grant=(await self._stub.IssueGrant(request)).grant)

    async def revoke_grant(self, sandbox: Sandbox) -> None:
        if sandbox.in_vault:
            await self._stub.RevokeGrant(pb.RevokeGrantRequest(sandbox_id=sandbox.id))

    async def record_quota(self, scope: str, detail: str) -> None:
        await self._stub.RecordQuota(pb.RecordQuotaRequest(scope=scope, detail=detail))

    async def revoke_certificate(self, worker_id: str) -> int:
        """Ends a worker's membership. Returns its certificate's generation, or zero if none."""
        return (await self._members.Dismiss(DismissRequest(worker_id=worker_id))).generation

    async def make_key(self, tenant: str, key_id: bytes) -> None:
        await self._keys.MakeDataKey(data_key_pb2.MakeDataKeyRequest(tenant=tenant, key_id=key_id))

    async def get_key(self, tenant: str, key_id: bytes) -> bytes:
        request = data_key_pb2.GetDataKeyRequest(tenant=tenant, key_id=key_id)
        return (await self._keys.GetDataKey(request)).secret

    async def erase_tenant(self, tenant: str, owner: bytes) -> None:
        await self._keys.EraseTenant(data_key_pb2.EraseTenantRequest(tenant=tenant, owner=owner))
