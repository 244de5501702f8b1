"""Encrypts sandboxes' variables and builds' logs for the database, under their tenant's key.

It takes connections of its own, so call it outside any transaction.
"""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.model.scopes import tenant_of
from caisson_proto.api.v1.build_pb2 import BuildLogLine
from caisson_scheduler.keys.tenant_keys import TenantKeys
from caisson_scheduler.model import sealing
from caisson_scheduler.model.records import StoredEnv


def _env_label(scope: str) -> str:
    """Not the sandbox's id: its forks and snapshots take the value as it is."""
    return f"env of scope {scope or '/'}"


def _log_label(build_id: str) -> str:
    return f"log of build {build_id}"


def _damaged(label: str) -> CaissonError:
    return CaissonError(
        Reason.INTERNAL,
        f"The stored {label} was altered in the database, or its key is gone. Restore a backup.",
    )


@dataclass
class RecordCipher:
    keys: TenantKeys

    async def seal_env(self, scope: str, env: Mapping[str, str]) -> StoredEnv:
        if not env:
            return {}
        key = await self.keys.current(tenant_of(scope))
        sealed = sealing.seal(key, _env_label(scope), json.dumps(dict(env)).encode())
        return b64encode(sealed).decode()

    async def open_env(self, scope: str, stored: StoredEnv) -> Mapping[str, str]:
        if not isinstance(stored, str):
            return stored
        label = _env_label(scope)
        try:
            env: dict[str, str] = json.loads(await self._open(label, b64decode(stored)))
        except ValueError:
            raise _damaged(label) from None
        return env

    async def seal_lines(self, scope: str, build_id: str, lines: Iterable[bytes]) -> list[bytes]:
        key = await self.keys.current(tenant_of(scope))
        return [sealing.seal(key, _log_label(build_id), line) for line in lines]

    async def open_line(self, build_id: str, stored: bytes) -> BuildLogLine:
        if stored.startswith(sealing.FORMAT):
            stored = await self._open(_log_label(build_id), stored)
        return BuildLogLine.FromString(stored)

    async def _open(self, label: str, sealed: bytes) -> bytes:
        try:
            return sealing.unseal(await self.keys.by_id(sealing.key_id_of(sealed)), label, sealed)
        except ValueError:
            raise _damaged(label) from None
        except CaissonError as error:
            raise (_damaged(label) if error.reason == Reason.NOT_FOUND else error) from None
