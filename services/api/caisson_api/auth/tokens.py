"""Tokens that name one sandbox or volume and the key that fetched them, with a MAC of both.

They are derived, so none is stored. Each works for as long as its subject and its key last.
"""

import hmac
from enum import StrEnum, auto
from typing import NamedTuple

from caisson_api.clients.backends import Backends
from caisson_api.clients.cache import Cache, Policy
from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.rpc.caller import current_caller
from caisson_proto.api.v1.route_pb2 import ROLE_USE
from caisson_proto.vault.v1.authentication_pb2 import GetTokenKeyRequest

_VERSION = "2"
_MAC_BYTES = 20


class Purpose(StrEnum):
    # A sandbox's commands and files.
    ACCESS = auto()
    # A sandbox's ports.
    TRAFFIC = auto()
    # One port of a sandbox, until a time.
    LINK = auto()
    # A volume's contents.
    VOLUME = auto()
    # One upload for a template's builds, until a time.
    UPLOAD = auto()


class Claim(NamedTuple):
    subject: str
    key_id: str


def derive(key: bytes, purpose: Purpose, claim: Claim) -> str:
    text = f"{claim.subject}~{claim.key_id}"
    mac = hmac.digest(key, f"{_VERSION}\0{purpose}\0{text}".encode(), "sha256")
    return f"{text}_{_VERSION}{mac[:_MAC_BYTES].hex()}"


def claim_of(key: bytes, purpose: Purpose, token: str) -> Claim | None:
    subject, _, key_id = token.rpartition("_")[0].rpartition("~")
    claim = Claim(subject, key_id)
    genuine = token.isascii() and hmac.compare_digest(derive(key, purpose, claim), token)
    return claim if genuine and subject else None


class Tokens:
    def __init__(self, backends: Backends) -> None:
        self._vault = backends.authentication
        self._key = Cache[str, bytes](Policy(1))
        backends.exits.push_async_callback(self._key.aclose)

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
