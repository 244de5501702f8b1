"""TenantService. The api lets only the root scope's admins call it."""

from dataclasses import dataclass

from caisson_lib.model.key_ids import SHARED_TENANT
from caisson_proto.api.v1 import tenant_pb2 as pb
from caisson_scheduler.controllers.erasure import Eraser
from caisson_scheduler.keys.tenant_keys import TenantKeys
from caisson_scheduler.model.key_rules import key_tenant, tenant_to_erase


@dataclass
class TenantServicer:
    keys: TenantKeys
    eraser: Eraser

    async def RotateDataKey(self, request: pb.RotateDataKeyRequest) -> pb.RotateDataKeyResponse:
        tenant = SHARED_TENANT if request.shared else key_tenant(request.scope)
        return pb.RotateDataKeyResponse(version=await self.keys.rotate(tenant))

    async def EraseTenant(self, request: pb.EraseTenantRequest) -> pb.EraseTenantResponse:
        await self.eraser.erase(tenant_to_erase(request.scope, request.confirm))
        return pb.EraseTenantResponse()
