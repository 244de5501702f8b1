# Generated from _async/scopes.py by tools/sync_sdk.py. Do not edit.
"""`client.scopes`: the tree of scopes, and its ceilings and limits."""

from collections.abc import Iterable

from caisson._inputs import arguments
from caisson._model.convert import to_record
from caisson._sync.transport import Resource
from caisson.errors import InvalidArgumentError
from caisson.records.vault import Limit, Scope
from caisson_proto.api.v1 import scope_pb2 as pb
from caisson_proto.api.v1 import tenant_pb2
from caisson_proto.api.v1.policy_pb2 import Policy


class Scopes(Resource):
    def create(self, path: str) -> Scope:
        """Makes a scope below one that exists, or returns it if it is there already."""
        request = pb.CreateScopeRequest(scope=arguments.scope(path))
        reply = self._transport.call(request, pb.CreateScopeResponse, repeatable=True)
        return to_record(Scope, reply.scope)

    def set(
        self,
        path: str,
        *,
        ceiling: Policy | arguments.LocalPath | None = None,
        rate: str | None = None,
        budget: int | None = None,
        limits: Iterable[Limit] = (),
        api_rate: str | None = None,
        clear_ceiling: bool = False,
        clear_limits: bool = False,
        reset_uses: bool = False,
    ) -> Scope:
        """Changes a scope below the key's own, and leaves what is not named as it is.

        Args:
            ceiling: A policy or a policy file: the most that its sandboxes may reach.
            rate, budget: Bound the uses of all secrets by all of its sandboxes together.
            limits: Finer limits, each merged into the one with its `secret` and `per_sandbox`.
            api_rate: The most API calls by all of its keys together, such as `100/s`, or `""`.
            clear_limits: Removes the limits that this call does not give.
        """
        overall = [Limit(rate=rate or "", budget=budget)] if rate or budget is not None else []
        request = pb.SetScopeRequest(
            scope=arguments.scope(path),
            ceiling=None if ceiling is None else arguments.policy(ceiling, (), ()),
            limits=map(arguments.limit, [*overall, *limits]),
            api_rate=api_rate,
            clear_ceiling=clear_ceiling,
            clear_limits=clear_limits,
            reset_uses=reset_uses,
        )
        reply = self._transport.call(request, pb.SetScopeResponse, repeatable=True)
        return to_record(Scope, reply.scope)

    def get(self, path: str | None = None) -> Scope:
        """A scope's own ceiling and limits, with their use. Those above it apply as well."""
        request = pb.GetScopeRequest(scope=arguments.scope(path))
        return to_record(Scope, (self._transport.call(request, pb.GetScopeResponse)).scope)

    def delete(self, path: str) -> None:
        """Removes a scope's ceiling, limits and API rate. Its quota, keys and sandboxes stay."""
        request = pb.DeleteScopeRequest(scope=arguments.scope(path))
        self._transport.call(request, pb.DeleteScopeResponse)

    def rotate_data_key(self, tenant: str | None = None, *, shared: bool = False) -> int:
        """Makes a new version of a data key for what is written next, and gives its number.

        Args:
            tenant: A top-level scope, or `/` for the root scope's own key.
            shared: Rotates the key of the built-in images and the root scope's templates instead.
        """
        if shared == (tenant is not None):
            raise InvalidArgumentError("Name a tenant, or else pass shared=True.")
        request = tenant_pb2.RotateDataKeyRequest(shared=True)
        if not shared:
            request.scope = arguments.scope(tenant)
        return (self._transport.call(request, tenant_pb2.RotateDataKeyResponse)).version

    def erase(self, tenant: str, *, confirm: str) -> None:
        """Deletes all that a top-level scope has, revokes its API keys and destroys its data key.

        This cannot be undone, so `confirm` must repeat the tenant's name.
        """
        request = tenant_pb2.EraseTenantRequest(scope=arguments.scope(tenant), confirm=confirm)
        self._transport.call(
            request, tenant_pb2.EraseTenantResponse, repeatable=True, no_timeout=True
        )

    def list(self, *, scope: str | None = None, limit: int | None = None) -> list[Scope]:
        """The scopes that have been created or set, at or below one, by path."""
        request = pb.ListScopesRequest(scope=arguments.scope(scope))
        found = self._transport.collect(request, pb.ListScopesResponse, limit)
        return [to_record(Scope, each) for each in found]
