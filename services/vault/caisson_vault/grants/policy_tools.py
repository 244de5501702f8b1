"""Explains and suggests policies, with the same decisions that the gateway makes."""

from caisson_lib.database import Database
from caisson_lib.model.scopes import lineage, requested_scope
from caisson_lib.policy import normalise_policy
from caisson_lib.policy.explain import explain
from caisson_lib.policy.suggest import Traffic
from caisson_proto.api.v1 import advice_pb2
from caisson_proto.api.v1.caller_pb2 import Caller
from caisson_vault.audit.reader import AuditReader
from caisson_vault.db import scopes, secrets
from caisson_vault.grants import header_sets
from caisson_vault.model.secrets import parse_name


class PolicyTools:
    def __init__(self, database: Database, reader: AuditReader) -> None:
        self._database = database
        self._reader = reader

    async def explain(
        self, caller: Caller, request: advice_pb2.ExplainPolicyRequest
    ) -> advice_pb2.ExplainPolicyResponse:
        scope = requested_scope(request.scope, caller.scope)
        policy = normalise_policy(request.policy)
        async with self._database.connection() as connection:
            ceilings = await scopes.ceilings(connection, lineage(scope))
            names = list(map(parse_name, request.secrets))
            members = await header_sets.members(connection, scope, policy.header_set)
            found = await secrets.nearest(connection, scope, [*names, *members])
        bindings = {name: found[name].binding if name in found else None for name in names}
        headers = [found[name].binding for name in members if name in found]
        return explain(request.url, request.method, policy, ceilings, bindings, headers)

    async def suggest(
        self, caller: Caller, request: advice_pb2.SuggestPolicyRequest
    ) -> advice_pb2.SuggestPolicyResponse:
        traffic, scope = Traffic(), caller.scope
        async for page in self._reader.read(caller.scope, request.sandbox_id):
            for record in page.records:
                traffic.add(record)
            scope = page.records[-1].scope
        ceilings = await self._database.query(scopes.ceilings, lineage(scope))
        return traffic.suggest(ceilings, hosts_only=request.hosts_only)
