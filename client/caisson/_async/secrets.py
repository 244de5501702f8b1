"""`client.secrets`: credentials that sandboxes use but never see."""

from collections.abc import Iterable, Mapping

from caisson._async.transport import AsyncResource
from caisson._inputs import arguments
from caisson._model.convert import to_record
from caisson.records.vault import RootKeyRotation, Secret
from caisson_proto.api.v1 import secret_pb2 as pb


class AsyncSecrets(AsyncResource):
    """`scope` is by default the key's own."""

    async def set(
        self,
        name: str,
        value: str,
        *,
        hosts: Iterable[str],
        methods: Iterable[str] = (),
        paths: Iterable[str] = (),
        header: str | None = None,
        in_query: Iterable[str] = (),
        in_path: Iterable[str] = (),
        allow_guest_credentials: bool = False,
        kind: str | None = None,
        options: Mapping[str, str | int] | None = None,
        rate: str | None = None,
        budget: int | None = None,
        reset_uses: bool = False,
        scope: str | None = None,
        shared: bool | None = None,
        etag: str | None = None,
    ) -> Secret:
        """Stores a secret, or replaces all of it but its count of uses.

        Args:
            name: Also the environment variable that holds its placeholder.
            hosts, methods, paths: The requests that may carry it. No methods or paths means all.
            header: Set on each of those requests, as in `Authorization: Bearer {}`.
            in_query: Query parameters that may hold the placeholder, such as `key`.
            in_path: Starts of paths that may hold it, such as `/bot{}`.
            allow_guest_credentials: Lets a guest send credentials of its own to those hosts.
            kind: `aws` for a key that the gateway signs with. `oauth-client`, `oauth-refresh`,
                `github-app` or `google` for a credential that the vault mints tokens with.
            options: What the kind needs besides the value, such as `token_url`.
            rate, budget: How many requests may carry it, as in `10/min`, and in all.
            shared: Whether the scopes below can use it. By default a new secret is not shared,
                and a stored one stays as it is.
            etag: A stored secret's. The call fails if that has been changed or revoked since.
        """
        request = pb.SetSecretRequest(
            name=name,
            scope=arguments.scope(scope),
            value=arguments.secret_value(value),
            binding=pb.Binding(
                hosts=arguments.several(hosts),
                methods=arguments.several(methods),
                paths=arguments.several(paths),
                header=header or "",
                in_query=arguments.several(in_query),
                in_path=arguments.several(in_path),
                allow_guest_credentials=allow_guest_credentials,
                kind=kind or "",
                options={name: str(option) for name, option in (options or {}).items()},
            ),
            rate=rate or "",
            budget=arguments.budget(budget),
            reset_uses=reset_uses,
            shared=shared,
            etag=etag or "",
        )
        return to_record(Secret, (await self._transport.call(request, pb.SetSecretResponse)).secret)

    async def rotate(self, name: str, value: str, *, scope: str | None = None) -> Secret:
        """Replaces only the value. Running sandboxes use it from their next request."""
        request = pb.RotateSecretRequest(
            name=name, scope=arguments.scope(scope), value=arguments.secret_value(value)
        )
        reply = await self._transport.call(request, pb.RotateSecretResponse, repeatable=True)
        return to_record(Secret, reply.secret)

    async def share(self, name: str, shared: bool = True, *, scope: str | None = None) -> Secret:
        """Lets the scopes below use a secret, or stops them from their next request."""
        request = pb.ShareSecretRequest(name=name, scope=arguments.scope(scope), shared=shared)
        reply = await self._transport.call(request, pb.ShareSecretResponse, repeatable=True)
        return to_record(Secret, reply.secret)

    async def get(self, name: str, *, scope: str | None = None) -> Secret:
        """A secret's binding, limits and use. No call returns its value."""
        request = pb.GetSecretRequest(name=name, scope=arguments.scope(scope))
        return to_record(Secret, (await self._transport.call(request, pb.GetSecretResponse)).secret)

    async def delete(self, name: str, *, scope: str | None = None) -> None:
        """Revokes a secret. Running sandboxes lose it from their next request."""
        request = pb.DeleteSecretRequest(name=name, scope=arguments.scope(scope))
        await self._transport.call(request, pb.DeleteSecretResponse)

    async def rotate_root_key(self) -> RootKeyRotation:
        """Replaces the key that all values are encrypted under. Back up the key file afterwards."""
        reply = await self._transport.call(pb.RotateRootKeyRequest(), pb.RotateRootKeyResponse)
        return to_record(RootKeyRotation, reply)

    async def list(self, *, scope: str | None = None, limit: int | None = None) -> list[Secret]:
        """The secrets at or below a scope, by scope and name, and those that the key inherits."""
        request = pb.ListSecretsRequest(scope=arguments.scope(scope))
        found = await self._transport.collect(request, pb.ListSecretsResponse, limit)
        return [to_record(Secret, secret) for secret in found]
