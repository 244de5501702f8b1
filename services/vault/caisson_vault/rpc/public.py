"""The public services, as the api relays them. It has already checked the caller's role."""

import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.tasks import Tasks
from caisson_lib.database import Database
from caisson_lib.model.scopes import lineage, requested_scope
from caisson_lib.policy import normalise_policy
from caisson_lib.policy.explain import explain
from caisson_lib.policy.suggest import Traffic
from caisson_lib.rpc.caller import current_caller
from caisson_proto.api.v1 import advice_pb2, audit_pb2, key_pb2, scope_pb2, secret_pb2
from caisson_vault.audit.reader import AuditReader
from caisson_vault.audit.transaction import AuditedDatabase
from caisson_vault.auth.api_keys import ApiKeys
from caisson_vault.crypto.keyring import Keyring
from caisson_vault.db import scopes, secrets
from caisson_vault.grants import header_sets
from caisson_vault.model.secrets import parse_name
from caisson_vault.secrets.root_key_rotation import rotate_root_key
from caisson_vault.secrets.scopes import Scopes
from caisson_vault.secrets.secrets import Secrets


@dataclass
class KeyServicer:
    keys: ApiKeys

    async def CreateKey(self, request: key_pb2.CreateKeyRequest) -> key_pb2.CreateKeyResponse:
        return await self.keys.create(current_caller(), request)

    async def ListKeys(self, request: key_pb2.ListKeysRequest) -> key_pb2.ListKeysResponse:
        return await self.keys.page(current_caller(), request)

    async def RevokeKey(self, request: key_pb2.RevokeKeyRequest) -> key_pb2.RevokeKeyResponse:
        return await self.keys.revoke(current_caller(), request)


@dataclass
class ScopeServicer:
    scopes: Scopes

    async def CreateScope(
        self, request: scope_pb2.CreateScopeRequest
    ) -> scope_pb2.CreateScopeResponse:
        scope = await self.scopes.create(current_caller(), request.scope)
        return scope_pb2.CreateScopeResponse(scope=scope)

    async def SetScope(self, request: scope_pb2.SetScopeRequest) -> scope_pb2.SetScopeResponse:
        return scope_pb2.SetScopeResponse(scope=await self.scopes.set(current_caller(), request))

    async def GetScope(self, request: scope_pb2.GetScopeRequest) -> scope_pb2.GetScopeResponse:
        scope = await self.scopes.get(current_caller(), request.scope)
        return scope_pb2.GetScopeResponse(scope=scope)

    async def ListScopes(
        self, request: scope_pb2.ListScopesRequest
    ) -> scope_pb2.ListScopesResponse:
        return await self.scopes.page(current_caller(), request)

    async def DeleteScope(
        self, request: scope_pb2.DeleteScopeRequest
    ) -> scope_pb2.DeleteScopeResponse:
        await self.scopes.delete(current_caller(), request.scope)
        return scope_pb2.DeleteScopeResponse()


@dataclass
class SecretServicer:
    secrets: Secrets
    db: AuditedDatabase
    keyring: Keyring
    tasks: Tasks

    async def SetSecret(self, request: secret_pb2.SetSecretRequest) -> secret_pb2.SetSecretResponse:
        secret = await self.secrets.set(current_caller(), request)
        return secret_pb2.SetSecretResponse(secret=secret)

    async def CreateHeaderSet(
        self, request: secret_pb2.CreateHeaderSetRequest
    ) -> secret_pb2.CreateHeaderSetResponse:
        set_id = await header_sets.create(
            self.db, self.keyring, current_caller(), request, self.secrets.bound
        )
        return secret_pb2.CreateHeaderSetResponse(id=set_id)

    async def RotateSecret(
        self, request: secret_pb2.RotateSecretRequest
    ) -> secret_pb2.RotateSecretResponse:
        secret = await self.secrets.rotate(current_caller(), request)
        return secret_pb2.RotateSecretResponse(secret=secret)

    async def ShareSecret(
        self, request: secret_pb2.ShareSecretRequest
    ) -> secret_pb2.ShareSecretResponse:
        secret = await self.secrets.share(current_caller(), request)
        return secret_pb2.ShareSecretResponse(secret=secret)

    async def GetSecret(self, request: secret_pb2.GetSecretRequest) -> secret_pb2.GetSecretResponse:
        secret = await self.secrets.get(current_caller(), request)
        return secret_pb2.GetSecretResponse(secret=secret)

    async def ListSecrets(
        self, request: secret_pb2.ListSecretsRequest
    ) -> secret_pb2.ListSecretsResponse:
        return await self.secrets.page(current_caller(), request)

    async def DeleteSecret(
        self, request: secret_pb2.DeleteSecretRequest
    ) -> secret_pb2.DeleteSecretResponse:
        await self.secrets.delete(current_caller(), request)
        return secret_pb2.DeleteSecretResponse()

    async def RotateRootKey(
        self, request: secret_pb2.RotateRootKeyRequest
    ) -> secret_pb2.RotateRootKeyResponse:
        # A write to the key file must not outlive the lock, as it would if the caller hung up.
        return await self.tasks.finish(rotate_root_key(self.db, self.keyring, current_caller()))


@dataclass
class AuditServicer:
    reader: AuditReader

    def ReadAudit(
        self, request: audit_pb2.ReadAuditRequest
    ) -> AsyncIterator[audit_pb2.ReadAuditResponse]:
        scope = requested_scope(request.scope, current_caller().scope)
        last = request.last if request.HasField("last") else None
        return self.reader.read(
            scope, request.sandbox_id, request.after, last, follow=request.follow
        )

    async def SearchAudit(
        self, request: audit_pb2.SearchAuditRequest
    ) -> audit_pb2.SearchAuditResponse:
        scope = requested_scope(request.scope, current_caller().scope)
        return await self.reader.search(scope, request)

    async def VerifyAudit(
        self, request: audit_pb2.VerifyAuditRequest
    ) -> audit_pb2.VerifyAuditResponse:
        return await self.reader.verify(current_caller().scope, request.after)


@dataclass
class PolicyServicer:
    """Explains and suggests policies, with the same decisions that the gateway makes."""

    database: Database
    reader: AuditReader

    async def ExplainPolicy(
        self, request: advice_pb2.ExplainPolicyRequest
    ) -> advice_pb2.ExplainPolicyResponse:
        scope = requested_scope(request.scope, current_caller().scope)
        policy = normalise_policy(request.policy)
        async with self.database.connection() as connection:
            ceilings = await scopes.ceilings(connection, lineage(scope))
            names = list(map(parse_name, request.secrets))
            members = await header_sets.members(connection, scope, policy.header_set)
            found = await secrets.nearest(connection, scope, [*names, *members])
        bindings = {name: found[name].binding if name in found else None for name in names}
        headers = [found[name].binding for name in members if name in found]
        url, method, push = request.url, request.method, request.push
        return explain(url, method, policy, ceilings, bindings, headers, push=push, now=time.time())

    async def SuggestPolicy(
        self, request: advice_pb2.SuggestPolicyRequest
    ) -> advice_pb2.SuggestPolicyResponse:
        if not request.sandbox_id:
            raise CaissonError(Reason.INVALID_ARGUMENT, "Name the sandbox whose traffic to allow.")
        traffic, scope = Traffic(), current_caller().scope
        async for page in self.reader.read(scope, request.sandbox_id):
            for record in page.records:
                traffic.add(record)
            scope = page.records[-1].scope
        ceilings = await self.database.query(scopes.ceilings, lineage(scope))
        return traffic.suggest(ceilings, hosts_only=request.hosts_only)
