"""`client.keys`: API keys."""

import math

from caisson._async.transport import AsyncResource
from caisson._inputs import arguments
from caisson._model.convert import to_record
from caisson._model.units import Duration, seconds
from caisson.errors import InvalidArgumentError
from caisson.records.vault import IssuedKey, Key, Role
from caisson_proto.api.v1 import key_pb2 as pb


class AsyncKeys(AsyncResource):
    async def create(
        self,
        name: str = "",
        *,
        role: Role = "use",
        scope: str | None = None,
        expires_in: Duration | None = None,
    ) -> IssuedKey:
        """Issues a key. Keep its `token`: it cannot be read again."""
        if expires_in is not None and not seconds(expires_in):
            # To the server, zero means never.
            raise InvalidArgumentError("A key cannot expire at once. Give a longer time, or none.")
        request = pb.CreateKeyRequest(
            name=name,
            role=arguments.role(role),
            scope=arguments.scope(scope),
            expires_in_seconds=math.ceil(seconds(expires_in or 0)),
        )
        return to_record(IssuedKey, await self._transport.call(request, pb.CreateKeyResponse))

    async def revoke(self, key: str | Key, *, keep_issued: bool = False) -> int:
        """Ends a key, given its id, and the keys that descend from it. Returns how many those were.

        The caller's own key is spared if it is one of them, and so are those that it issued.
        """
        key_id = key if isinstance(key, str) else key.id
        if key_id.strip().startswith(("caisson_", "e2b_")):
            # The id goes in the URL, which proxies and logs keep.
            raise InvalidArgumentError("Give the key's id, from `caisson key ls`, not the key.")
        request = pb.RevokeKeyRequest(key_id=key_id, keep_issued=keep_issued)
        return (await self._transport.call(request, pb.RevokeKeyResponse)).issued_revoked

    async def list(self, *, scope: str | None = None, limit: int | None = None) -> list[Key]:
        """The keys at or below a scope, newest first."""
        request = pb.ListKeysRequest(scope=arguments.scope(scope))
        found = await self._transport.collect(request, pb.ListKeysResponse, limit)
        return [to_record(Key, key) for key in found]
