"""Checks the key that a token was given to, so that the token ends when the key does."""

import asyncio
import time
from collections import OrderedDict
from typing import TYPE_CHECKING, NamedTuple

from caisson_lib.errors import CaissonError, Reason
from caisson_proto.api.v1.caller_pb2 import Caller
from caisson_proto.vault.v1.authentication_pb2 import CheckKeyRequest

if TYPE_CHECKING:
    from caisson_proto.vault.v1.authentication_pb2_grpc import AuthenticationServiceAsyncStub

TRUST_SECONDS = 1.0
ANSWER_SECONDS = 1.0
_OUTAGE_SECONDS = 5.0
_REMEMBERED = 16384


class _Answer(NamedTuple):
    caller: Caller
    expiry: float
    era: int


class Holders:
    """While the vault is away its last answer stands, so that work in sandboxes goes on."""

    def __init__(self, vault: "AuthenticationServiceAsyncStub") -> None:
        self._vault = vault
        self._answers: OrderedDict[str, _Answer] = OrderedDict()
        self._era = 0

    def doubt(self) -> None:
        """Has every key checked again at its next use."""
        self._era += 1

    def note(self, caller: Caller) -> None:
        """A key that was accepted just now. It serves only as a last answer."""
        if caller.key_id not in self._answers:
            self._keep(_Answer(caller, 0, self._era))

    async def caller(self, key_id: str) -> Caller:
        last, era = self._answers.get(key_id), self._era
        if last and last.era == era and time.monotonic() < last.expiry:
            return last.caller
        try:
            async with asyncio.timeout(ANSWER_SECONDS if last else None):
                caller = (await self._vault.CheckKey(CheckKeyRequest(key_id=key_id))).caller
            seconds = TRUST_SECONDS
        except (TimeoutError, CaissonError) as error:
            if isinstance(error, CaissonError) and error.reason == Reason.UNAUTHENTICATED:
                self._answers.pop(key_id, None)
            if not (last := self._answers.get(key_id)):
                if isinstance(error, CaissonError):
                    raise
                return await self.caller(key_id)
            caller, seconds = last.caller, _OUTAGE_SECONDS
        self._keep(_Answer(caller, time.monotonic() + seconds, era))
        return caller

    async def confirm(self, key_id: str) -> None:
        """Raises if a key that was accepted has ended since."""
        await self.caller(key_id)

    def _keep(self, answer: _Answer) -> None:
        self._answers[answer.caller.key_id] = answer
        self._answers.move_to_end(answer.caller.key_id)
        if len(self._answers) > _REMEMBERED:
            self._answers.popitem(last=False)
