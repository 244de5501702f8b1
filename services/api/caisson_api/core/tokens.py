"""Tokens that name one sandbox or volume, and carry a MAC of that name.

They are derived, so none is stored, and each stays the same for as long as its subject lasts.
"""

import hmac
from enum import StrEnum, auto
from typing import TYPE_CHECKING

from caisson_lib.caller import current_caller
from caisson_lib.errors import CaissonError, Reason
from caisson_proto.api.v1.route_pb2 import ROLE_USE
from caisson_proto.vault.v1.authentication_pb2 import GetTokenKeyRequest

if TYPE_CHECKING:
    from caisson_proto.vault.v1.authentication_pb2_grpc import AuthenticationServiceAsyncStub

_VERSION = "1"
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


def derive(key: bytes, purpose: Purpose, subject: str) -> str:
    mac = hmac.digest(key, f"{_VERSION}\0{purpose}\0{subject}".encode(), "sha256")
    return f"{subject}_{_VERSION}{mac[:_MAC_BYTES].hex()}"


def subject_of(key: bytes, purpose: Purpose, token: str) -> str | None:
    subject = token.rpartition("_")[0]
    genuine = token.isascii() and hmac.compare_digest(derive(key, purpose, subject), token)
    return subject if genuine and subject else None


class Tokens:
    def __init__(self, vault: "AuthenticationServiceAsyncStub") -> None:
        self._vault = vault
        self._key = b""

    async def key(self) -> bytes:
        if not self._key:
            self._key = (await self._vault.GetTokenKey(GetTokenKeyRequest())).key
        return self._key

    async def mint(self, purpose: Purpose, subject: str) -> str:
        """For a subject that the current caller has been shown, and so is in its scope."""
        caller = current_caller()
        if caller.role < ROLE_USE or caller.sandbox_id:
            raise CaissonError(
                Reason.PERMISSION_DENIED, "Only a key with the role use or admin is given tokens."
            )
        return derive(await self.key(), purpose, subject)

    async def subject(self, purpose: Purpose, token: str) -> str:
        """What a genuine token names, which may have been deleted since."""
        if subject := subject_of(await self.key(), purpose, token.strip()):
            return subject
        raise CaissonError(Reason.UNAUTHENTICATED, f"The {purpose} token is missing or not valid.")
