"""The services for the api, the scheduler and the gateways."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from cryptography.hazmat.primitives.serialization import Encoding

from caisson_lib.database import Database
from caisson_proto.vault.v1 import authentication_pb2 as authentication
from caisson_proto.vault.v1 import data_key_pb2 as data_key
from caisson_proto.vault.v1 import gateway_pb2 as gateway
from caisson_proto.vault.v1 import grant_pb2 as grant
from caisson_vault.audit.transaction import AuditedDatabase
from caisson_vault.auth.api_keys import ApiKeys
from caisson_vault.auth.api_rates import spend_calls
from caisson_vault.auth.tickets import LIFETIME_SECONDS, issue_ticket, redeem_ticket
from caisson_vault.crypto.ca import CertificateAuthority
from caisson_vault.egress.writer import EgressWriter
from caisson_vault.grants.grants import Grants
from caisson_vault.grants.watch import ChangeFeed
from caisson_vault.secrets.data_keys import DataKeys
from caisson_vault.secrets.minter import Minter
from caisson_vault.secrets.scopes import Scopes


@dataclass
class AuthenticationServicer:
    keys: ApiKeys
    scopes: Scopes
    database: Database
    token_key: bytes = field(repr=False)

    async def Authenticate(
        self, request: authentication.AuthenticateRequest
    ) -> authentication.AuthenticateResponse:
        return authentication.AuthenticateResponse(caller=await self.keys.authenticate(request.key))

    async def CheckKey(
        self, request: authentication.CheckKeyRequest
    ) -> authentication.CheckKeyResponse:
        return authentication.CheckKeyResponse(caller=await self.keys.check(request.key_id))

    async def SpendCalls(
        self, request: authentication.SpendCallsRequest
    ) -> authentication.SpendCallsResponse:
        return await spend_calls(self.database, request.scope, request.count)

    async def FindScope(
        self, request: authentication.FindScopeRequest
    ) -> authentication.FindScopeResponse:
        return await self.scopes.find(request)

    async def IssueRootKey(
        self, request: authentication.IssueRootKeyRequest
    ) -> authentication.IssueRootKeyResponse:
        return authentication.IssueRootKeyResponse(key=await self.keys.issue_root())

    async def GetTokenKey(
        self, request: authentication.GetTokenKeyRequest
    ) -> authentication.GetTokenKeyResponse:
        return authentication.GetTokenKeyResponse(key=self.token_key)

    async def IssueTicket(
        self, request: authentication.IssueTicketRequest
    ) -> authentication.IssueTicketResponse:
        caller = await self.keys.authenticate(request.key)
        ticket = await issue_ticket(self.database, caller.key_id, request.key)
        return authentication.IssueTicketResponse(ticket=ticket, lifetime_seconds=LIFETIME_SECONDS)

    async def RedeemTicket(
        self, request: authentication.RedeemTicketRequest
    ) -> authentication.RedeemTicketResponse:
        key = await redeem_ticket(self.database, request.ticket)
        return authentication.RedeemTicketResponse(key=key)


@dataclass
class GrantServicer:
    grants: Grants
    db: AuditedDatabase

    async def IssueGrant(self, request: grant.IssueGrantRequest) -> grant.IssueGrantResponse:
        return grant.IssueGrantResponse(grant=await self.grants.issue(request))

    async def RevokeGrant(self, request: grant.RevokeGrantRequest) -> grant.RevokeGrantResponse:
        await self.grants.revoke(request.sandbox_id)
        return grant.RevokeGrantResponse()

    async def RecordQuota(self, request: grant.RecordQuotaRequest) -> grant.RecordQuotaResponse:
        async with self.db.transaction(exclusive=False) as tx:
            tx.record("quota.set", request.scope, request.scope or "/", request.detail)
        return grant.RecordQuotaResponse()


@dataclass
class DataKeyServicer:
    keys: DataKeys

    async def MakeDataKey(
        self, request: data_key.MakeDataKeyRequest
    ) -> data_key.MakeDataKeyResponse:
        await self.keys.make(request.tenant, request.key_id)
        return data_key.MakeDataKeyResponse()

    async def GetDataKey(self, request: data_key.GetDataKeyRequest) -> data_key.GetDataKeyResponse:
        return data_key.GetDataKeyResponse(
            secret=await self.keys.get(request.tenant, request.key_id)
        )

    async def EraseTenant(
        self, request: data_key.EraseTenantRequest
    ) -> data_key.EraseTenantResponse:
        await self.keys.erase_tenant(request.tenant, request.owner)
        return data_key.EraseTenantResponse()


@dataclass
class GatewayServicer:
    ca: CertificateAuthority
    db: AuditedDatabase
    grants: Grants
    changes: ChangeFeed
    writer: EgressWriter
    minter: Minter

    async def GetAuthority(
        self, request: gateway.GetAuthorityRequest
    ) -> gateway.GetAuthorityResponse:
        return gateway.GetAuthorityResponse(root_pem=self.ca.root_pem)

    async def IssueIntermediate(
        self, request: gateway.IssueIntermediateRequest
    ) -> gateway.IssueIntermediateResponse:
        certificate = self.ca.certify(request.public_key)
        async with self.db.transaction(exclusive=False) as tx:
            record = tx.record("authority.issue", "", f"{certificate.serial_number:x}")
            record.worker_id = request.worker_id
        return gateway.IssueIntermediateResponse(
            certificate_pem=certificate.public_bytes(Encoding.PEM), root_pem=self.ca.root_pem
        )

    async def GetRights(self, request: gateway.GetRightsRequest) -> gateway.GetRightsResponse:
        return await self.grants.effective_policy(request)

    async def RenewToken(self, request: gateway.RenewTokenRequest) -> gateway.RenewTokenResponse:
        return gateway.RenewTokenResponse(error=await self.minter.renew(request))

    def WatchRights(
        self, request: gateway.WatchRightsRequest
    ) -> AsyncIterator[gateway.WatchRightsResponse]:
        return self.changes.watch(request.worker_id)

    async def RecordEgress(
        self, request: gateway.RecordEgressRequest
    ) -> gateway.RecordEgressResponse:
        return await self.writer.record(request)

    async def StreamEgress(
        self, requests: AsyncIterator[gateway.RecordEgressRequest]
    ) -> AsyncIterator[gateway.RecordEgressResponse]:
        async for request in requests:
            yield await self.writer.record(request)
