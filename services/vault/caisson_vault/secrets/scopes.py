"""Scopes, with their ceilings and limits."""

import difflib

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.model.scopes import governed_scope, requested_scope, tenant_of
from caisson_lib.policy import normalise_policy
from caisson_proto.api.v1 import scope_pb2
from caisson_proto.api.v1.caller_pb2 import Caller
from caisson_proto.api.v1.scope_pb2 import Scope
from caisson_proto.vault.v1.authentication_pb2 import FindScopeRequest, FindScopeResponse
from caisson_vault.audit.transaction import AuditedDatabase
from caisson_vault.db import audit, call_meters, notifications, scopes
from caisson_vault.model.audit_details import summarise_scope
from caisson_vault.model.limits import merge_limits, normalise_rate
from caisson_vault.model.paging import DEFAULT_PAGE_SIZE, cut_page, read_token
from caisson_vault.model.tenant_bounds import require_room

_MAX_COMPARED = 500


class Scopes:
    def __init__(self, db: AuditedDatabase, bound: int) -> None:
        self._db = db
        self._bound = bound

    async def create(self, caller: Caller, text: str) -> Scope:
        path = requested_scope(text, caller.scope)
        async with self._db.transaction(exclusive=False) as tx:
            if found := await scopes.get(tx.connection, path):
                return found
            count = await scopes.count(tx.connection, tenant_of(path)) + 1
            remedy = "Remove some, or have the operator raise vault.max_scopes"
            require_room(path, count, self._bound, "scopes", remedy)
            await scopes.put(tx.connection, Scope(path=path), reset_uses=False)
            tx.record("scope.create", path, path or "/")
            return await scopes.get(tx.connection, path) or Scope(path=path)

    async def find(self, request: FindScopeRequest) -> FindScopeResponse:
        if request.in_audit:
            await self._db.flush()
        async with self._db.connection() as connection:
            if await scopes.in_use(connection, request.scope) or (
                request.in_audit and await audit.any_in(connection, request.scope)
            ):
                return FindScopeResponse(exists=True)
            known = await scopes.paths(connection, request.within, _MAX_COMPARED)
        # Comparing long names is slow.
        short = [path for path in known if len(path) <= 80]
        similar = difflib.get_close_matches(request.scope, short, n=1, cutoff=0.75)
        return FindScopeResponse(similar="".join(similar))

    async def set(self, caller: Caller, request: scope_pb2.SetScopeRequest) -> Scope:
        path = governed_scope(request.scope, caller.scope)
        if request.HasField("ceiling") and request.clear_ceiling:
            raise CaissonError(Reason.INVALID_ARGUMENT, "Set a ceiling or clear it, not both.")
        if request.ceiling.open or request.ceiling.header_set:
            raise CaissonError(
                Reason.INVALID_ARGUMENT,
                "A ceiling has only rules. Allow `*` and `0.0.0.0/0` in place of `open`.",
            )
        if request.ceiling.record or request.ceiling.replay:
            raise CaissonError(
                Reason.INVALID_ARGUMENT,
                "A ceiling has only rules. Give `record` and `replay` to each sandbox or build.",
            )
        ceiling = normalise_policy(request.ceiling) if request.HasField("ceiling") else None
        async with self._db.transaction() as tx:
            old = await scopes.get(tx.connection, path) or Scope()
            if ceiling is None and old.HasField("ceiling") and not request.clear_ceiling:
                ceiling = old.ceiling
            limits = merge_limits([] if request.clear_limits else old.limits, request.limits)
            api_rate = normalise_rate((request if request.HasField("api_rate") else old).api_rate)
            scope = Scope(path=path, ceiling=ceiling, limits=limits, api_rate=api_rate)
            await scopes.put(tx.connection, scope, reset_uses=request.reset_uses)
            await notifications.scope_changed(tx.connection, path)
            detail = summarise_scope(scope) + "; uses reset" * request.reset_uses
            tx.record("scope.set", path, path or "/", detail)
            return await scopes.get(tx.connection, path) or scope

    async def get(self, caller: Caller, text: str) -> Scope:
        path = requested_scope(text, caller.scope)
        return await self._db.query(scopes.get, path) or Scope(path=path)

    async def page(
        self, caller: Caller, request: scope_pb2.ListScopesRequest
    ) -> scope_pb2.ListScopesResponse:
        path = requested_scope(request.scope, caller.scope)
        size = request.page_size or DEFAULT_PAGE_SIZE
        found = await self._db.query(scopes.page, path, read_token(request.page_token), size + 1)
        listed, token = cut_page(found, size, lambda scope: scope.path, Scope.ByteSize)
        return scope_pb2.ListScopesResponse(scopes=listed, next_page_token=token)

    async def delete(self, caller: Caller, text: str) -> None:
        path = governed_scope(text, caller.scope)
        async with self._db.transaction() as tx:
            if not await scopes.delete(tx.connection, path):
                raise CaissonError(
                    Reason.NOT_FOUND,
                    f"Scope {path or '/'} has no record. `caisson scope ls` shows those that do.",
                )
            await call_meters.forget(tx.connection, path)
            await notifications.scope_changed(tx.connection, path)
            tx.record("scope.delete", path, path or "/")
