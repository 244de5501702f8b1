"""Mints tokens from the credentials that never leave the vault.

A refresh token may work only once. So a replica asks a token server only under a lease in the
database, and keeps trying to store the answer whatever becomes of its caller or the database.
"""

import asyncio
import logging
import time
from secrets import token_hex
from typing import Self, TypeGuard

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.failpoints import failpoint
from caisson_lib.base.tasks import Tasks
from caisson_lib.settings.netgw import NetgwSettings
from caisson_proto.api.v1.audit_pb2 import AUDIT_OUTCOME_FAILED
from caisson_proto.api.v1.secret_pb2 import Binding
from caisson_proto.vault.v1.gateway_pb2 import RenewTokenRequest
from caisson_vault.audit.transaction import AuditedDatabase
from caisson_vault.crypto.keyring import Keyring
from caisson_vault.db import grants, mints, notifications
from caisson_vault.db.mints import MintState
from caisson_vault.model.credentials import AWS, Credential, decode_credential, sealing_context
from caisson_vault.model.token_requests import Minted, read_answer, token_request
from caisson_vault.secrets.token_client import TokenClient, Unreachable

log = logging.getLogger(__name__)

ASK_SECONDS = 20.0
LEASE_SECONDS = 40.0
# After a lease that was never ended. Its holder may have an answer, and have lost the database.
GRACE_SECONDS = 10.0
PAUSE_SECONDS = 5.0
_POLL_SECONDS = 0.2
# The supervisor kills a service 30 s after it asks it to stop.
_CLOSE_SECONDS = 25
# How long a request waits for a token: with one that still works, and with none.
_PATIENCE_SECONDS = 5, 45


class Minter:
    def __init__(self, db: AuditedDatabase, keyring: Keyring, settings: NetgwSettings) -> None:
        self._db = db
        self._keyring = keyring
        self._client = TokenClient(settings)
        self._tasks = Tasks()
        self._running: dict[tuple[str, str], asyncio.Task[None]] = {}
        self._closing = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        """An answer that is on its way may hold the only refresh token that works."""
        self._closing = True
        async with self._tasks:
            if self._running:
                await asyncio.wait(self._running.values(), timeout=_CLOSE_SECONDS)

    async def renew(self, request: RenewTokenRequest) -> str:
        """Says why the secret has no token that works, if it has none."""
        held = await self._db.query(grants.sealed_secrets, request.sandbox_id, request.worker_id)
        secret = next((each for each in held if each.name == request.name), None)
        if not secret or Binding.FromString(secret.binding).kind in ("", AWS):
            return ""  # The gateway is behind, and its next `GetRights` will tell it.
        key = secret.scope, secret.name
        credential = await self._open(secret)
        if not credential.is_due(time.time(), rejected=request.rejected):
            return ""
        if not (task := self._running.get(key)):
            task = self._running[key] = self._tasks.spawn(self._mint(*key, credential.mint_time))
            task.add_done_callback(lambda _: self._running.pop(key))
        await asyncio.wait([task], timeout=_PATIENCE_SECONDS[credential.expire_time <= time.time()])
        state = await self._db.query(mints.state, *key)
        if not _mints(state) or (await self._open(state)).expire_time > time.time():
            return ""
        return state.error or "The token is not ready yet. Try again."

    async def _open(self, sealed: MintState | grants.SealedSecret) -> Credential:
        stored = await self._keyring.open(sealed.envelope, sealing_context(sealed.binding))
        return decode_credential(stored)

    async def _mint(self, scope: str, name: str, stale: float) -> None:
        """Returns once the token minted at `stale` is replaced, or a try at that has failed."""
        while not self._closing:
            state = await self._db.query(mints.state, scope, name)
            if not _mints(state) or (await self._open(state)).mint_time != stale:
                return
            if state.held and not state.lease:
                return
            lease, start = token_hex(8), asyncio.get_running_loop().time()
            if await self._db.query(mints.take_lease, state, lease, LEASE_SECONDS):
                grace = GRACE_SECONDS if state.lease else 0
                await asyncio.sleep(grace)
                await self._mint_leased(scope, name, stale, lease, start + grace + ASK_SECONDS)
                return
            await asyncio.sleep(_POLL_SECONDS)

    async def _mint_leased(
        self, scope: str, name: str, stale: float, lease: str, deadline: float
    ) -> None:
        # Only what is read under the lease is sure to be unspent.
        state = await self._db.query(mints.state, scope, name)
        if not state or state.lease != lease:
            return
        binding, old = Binding.FromString(state.binding), await self._open(state)
        if old.mint_time != stale:
            await self._db.query(mints.end_lease, state.id, lease)
            return
        now = time.time()
        request = await asyncio.to_thread(token_request, binding, old, now)
        try:
            status, body = await self._client.post(request, deadline)
            minted = read_answer(binding.kind, old, status, body, now)
        except Unreachable as error:
            minted = Minted(old, str(error))
        await failpoint("vault.token_minted")
        while True:
            try:
                await self._store(scope, name, state, old, minted)
                return
            except CaissonError as error:
                if error.reason != Reason.UNAVAILABLE:
                    raise
                log.warning("cannot store a token yet", extra={"error": error.message})
                await asyncio.sleep(1)

    async def _store(
        self, scope: str, name: str, leased: MintState, old: Credential, minted: Minted
    ) -> None:
        """Even if the lease has passed to another, so long as nothing newer is stored."""
        async with self._db.transaction(exclusive=False) as tx:
            state = await mints.state(tx.connection, scope, name)
            if not state or (state.id, state.version) != (leased.id, leased.version):
                return
            if await self._open(state) != old:
                await mints.end_lease(tx.connection, state.id, leased.lease)
                return
            if minted.credential != old:
                label, context = state.envelope.label, sealing_context(state.binding)
                await self._keyring.put(tx.connection, label, minted.credential.encode(), context)
                await notifications.scope_changed(tx.connection, scope)
            pause = PAUSE_SECONDS if minted.error else 0
            await mints.end_lease(tx.connection, state.id, leased.lease, minted.error, pause)
            seconds = minted.credential.expire_time - minted.credential.mint_time
            record = tx.record("secret.mint", scope, name, minted.error or f"for {seconds:.0f} s")
            if minted.error:
                record.outcome = AUDIT_OUTCOME_FAILED


def _mints(state: MintState | None) -> TypeGuard[MintState]:
    """An admin may have revoked the secret meanwhile, or set it again as another kind."""
    return state is not None and Binding.FromString(state.binding).kind not in ("", AWS)
