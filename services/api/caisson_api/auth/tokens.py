"""Mints and checks tokens, with the signing key that the vault keeps."""

from caisson_api.clients.cache import Cache, CachePolicy, Caches
from caisson_api.clients.channels import AuthenticationStub
from caisson_api.model.tokens import Claim, Purpose, claim_of, derive
from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.rpc.caller import current_caller
from caisson_proto.api.v1.route_pb2 import ROLE_USE
from caisson_proto.vault.v1.authentication_pb2 import GetTokenKeyRequest


class Tokens:
    def __init__(self, vault: AuthenticationStub, caches: Caches) -> None:
        self._vault = vault
        self._key: Cache[str, bytes] = caches.new(CachePolicy(1))

    async def key(self) -> bytes:
        async def fetch() -> bytes:
            return (await self._vault.GetTokenKey(GetTokenKeyRequest())).key

        return await self._key.get("", fetch)

    async def mint(self, purpose: Purpose, subject: str) -> str:
        """For a subject that the current caller has been shown, and so is in its scope."""
        caller = current_caller()
        if caller.role < ROLE_USE or caller.sandbox_id:
            raise CaissonError(
                Reason.PERMISSION_DENIED, "Only a key with the role use or admin is given tokens."
            )
        return derive(await self.key(), purpose, Claim(subject, caller.key_id))

    async def claim(self, purpose: Purpose, token: str) -> Claim:
        """What a genuine token names. Its subject and its key may have ended since."""
        if claim := claim_of(await self.key(), purpose, token.strip()):
            return claim
        raise CaissonError(Reason.UNAUTHENTICATED, f"The {purpose} token is missing or not valid.")
