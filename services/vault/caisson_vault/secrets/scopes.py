"""Scopes, with their ceilings and limits."""

import difflib
from collections.abc import Iterable

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.model.scopes import governed_scope, requested_scope, tenant_of
from caisson_lib.policy import normalise_policy
from caisson_proto.api.v1 import scope_pb2
from caisson_proto.api.v1.caller_pb2 import Caller
from caisson_proto.api.v1.scope_pb2 import Limit, Scope
from caisson_proto.vault.v1.authentication_pb2 import FindScopeRequest, FindScopeResponse
from caisson_vault.audit.log import AuditLog
from caisson_vault.db import audit, call_meters, notifications
from caisson_vault.db import scopes as store
from caisson_vault.model.audit_details import summarise_limit, summarise_policy
from caisson_vault.model.limits import normalise_rate
from caisson_vault.model.paging import DEFAULT_PAGE_SIZE, cut_page, read_token
from caisson_vault.model.tenant_bounds import require_room
from caisson_vault.secrets.secrets import parse_name

MAX_LIMITS = 128
_MAX_COMPARED = 500


class Scopes:
    def __init__(self, log: AuditLog, bound: int) -> None:
        self._log = log
        self._bound = bound

    async def create(self, caller: Caller, text: str) -> Scope:
        path = requested_scope(text, caller.scope)
        async with self._log.change() as change:
            if found := await store.get(change.connection, path):
                return found
            count = await store.count(change.connection, tenant_of(path)) + 1
            cure = "Remove some, or have the operator raise vault.max_scopes"
            require_room(path, count, self._bound, "scopes", cure)
            await store.put(change.connection, Scope(path=path), reset_uses=False)
            change.record("scope.create", path, path or "/")
            return await store.get(change.connection, path) or Scope(path=path)

    async def find(self, request: FindScopeRequest) -> FindScopeResponse:
        async with self._log.database.connection() as connection:
            if await store.in_use(connection, request.scope) or (
                request.in_audit and await audit.any_in(connection, request.scope)
            ):
                return FindScopeResponse(exists=True)
            known = await store.paths(connection, request.within, _MAX_COMPARED)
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
        ceiling = normalise_policy(request.ceiling) if request.HasField("ceiling") else None
        async with self._log.change() as change:
            old = await store.get(change.connection, path) or Scope()
            if ceiling is None and old.HasField("ceiling") and not request.clear_ceiling:
                ceiling = old.ceiling
            limits = merge_limits([] if request.clear_limits else old.limits, request.limits)
            api_rate = normalise_rate((request if request.HasField("api_rate") else old).api_rate)
            scope = Scope(path=path, ceiling=ceiling, limits=limits, api_rate=api_rate)
            await store.put(change.connection, scope, reset_uses=request.reset_uses)
            await notifications.scope_changed(change.connection, path)
            detail = _summary(scope) + "; uses reset" * request.reset_uses
            change.record("scope.set", path, path or "/", detail)
            return await store.get(change.connection, path) or scope

    async def get(self, caller: Caller, text: str) -> Scope:
        path = requested_scope(text, caller.scope)
        async with self._log.database.connection() as connection:
            return await store.get(connection, path) or Scope(path=path)

    async def page(
        self, caller: Caller, request: scope_pb2.ListScopesRequest
    ) -> scope_pb2.ListScopesResponse:
        path = requested_scope(request.scope, caller.scope)
        size = request.page_size or DEFAULT_PAGE_SIZE
        async with self._log.database.connection() as connection:
            found = await store.page(connection, path, read_token(request.page_token), size + 1)
        scopes, token = cut_page(found, size, lambda scope: scope.path, Scope.ByteSize)
        return scope_pb2.ListScopesResponse(scopes=scopes, next_page_token=token)

    async def delete(self, caller: Caller, text: str) -> None:
        path = governed_scope(text, caller.scope)
        async with self._log.change() as change:
            if not await store.delete(change.connection, path):
                raise CaissonError(
                    Reason.NOT_FOUND,
                    f"Scope {path or '/'} has no record. `caisson scope ls` shows those that do.",
                )
            await call_meters.forget(change.connection, path)
            await notifications.scope_changed(change.connection, path)
            change.record("scope.delete", path, path or "/")


def merge_limits(present: Iterable[Limit], changes: Iterable[Limit]) -> list[Limit]:
    """A change with neither a rate nor a budget removes its limit."""
    merged = {(limit.secret, limit.per_sandbox): limit for limit in present}
    for change in changes:
        secret = change.secret and parse_name(change.secret)
        key = secret, change.per_sandbox
        rate = normalise_rate(change.rate)
        if not rate and not change.HasField("budget"):
            merged.pop(key, None)
            continue
        old = merged.get(key, Limit())
        merged[key] = Limit(
            secret=secret,
            per_sandbox=change.per_sandbox,
            rate=rate or old.rate,
            budget=store.budget_of(change if change.HasField("budget") else old),
        )
    if len(merged) > MAX_LIMITS:
        raise CaissonError(
            Reason.LIMIT_EXCEEDED, f"A scope can have {MAX_LIMITS} limits. Remove some first."
        )
    return list(merged.values())


def _summary(scope: Scope) -> str:
    ceiling = summarise_policy(scope.ceiling) if scope.HasField("ceiling") else "none"
    limits = (
        f"{limit.secret or 'all secrets'}{' per sandbox' * limit.per_sandbox}: "
        + summarise_limit(limit.rate, store.budget_of(limit))
        for limit in scope.limits
    )
    api_rate = [f"API rate: {scope.api_rate}"] * bool(scope.api_rate)
    return "; ".join([*api_rate, *limits, f"ceiling: {ceiling}"])
