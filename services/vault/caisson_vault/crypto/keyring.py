"""Seals and opens envelopes with the root key, which is never in the database.

The key file changes only under the audit head's lock. Whoever holds that lock and reads the file
therefore seals with a key that no rotation is about to drop.
"""

import asyncio
from pathlib import Path

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Connection
from caisson_vault.crypto.root_key_file import read_root_keys, write_root_keys
from caisson_vault.db import envelopes
from caisson_vault.model.envelopes import Envelope, RootKey, rewrap, seal, unseal


class Keyring:
    """Methods that take a connection need the audit head locked on it."""

    def __init__(self, path: Path, is_a_copy: bool) -> None:
        self._path = path
        self._is_a_copy = is_a_copy
        self._keys: dict[str, RootKey] = {}

    async def _load(self) -> list[RootKey]:
        keys = await asyncio.to_thread(read_root_keys, self._path)
        self._keys = {key.id: key for key in keys}
        return keys

    async def _key_of(self, envelope: Envelope) -> RootKey:
        if envelope.root_key_id not in self._keys:
            await self._load()
        if key := self._keys.get(envelope.root_key_id):
            return key
        raise CaissonError(
            Reason.UNAVAILABLE,
            f"The database needs root key {envelope.root_key_id}, which is not in {self._path}. "
            "Restore the file that was saved with this database. Replicas must share one file.",
        )

    async def create_if_absent(self) -> None:
        if not self._path.exists():
            await asyncio.to_thread(write_root_keys, self._path, [RootKey()])

    async def put(
        self, connection: Connection, label: str, value: bytes, context: bytes = b""
    ) -> None:
        newest, *_ = await self._load()
        await envelopes.put(connection, [seal(newest, label, value, context)])

    async def open(self, envelope: Envelope, context: bytes = b"") -> bytes:
        return unseal(await self._key_of(envelope), envelope, context)

    async def add_key(self) -> RootKey:
        if self._is_a_copy:
            raise CaissonError(
                Reason.WRONG_STATE,
                "Each vault of this cluster has its own copy of the root key, so the others would "
                "lack a new one. Run `caisson cluster init --add-root-key`; "
                "see docs/operating/cluster.md.",
            )
        keys = [RootKey(), *await self._load()]
        await asyncio.to_thread(write_root_keys, self._path, keys)
        return keys[0]

    async def rewrap(self, connection: Connection) -> int:
        """Wraps every envelope's key with the newest root key, and says how many."""
        newest, *_ = await self._load()
        total = 0
        while batch := await envelopes.wrapped_by_others(connection, newest.id, limit=500):
            await envelopes.put(
                connection, [rewrap(await self._key_of(e), newest, e) for e in batch]
            )
            total += len(batch)
        return total

    async def drop_old_keys(self, connection: Connection) -> None:
        newest, *older = await self._load()
        if older and not await envelopes.wrapped_by_others(connection, newest.id, limit=1):
            await asyncio.to_thread(write_root_keys, self._path, [newest])
            await self._load()
