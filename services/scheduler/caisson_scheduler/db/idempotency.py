"""Idempotency keys. A key is noted when its operation begins, and forgotten if that fails."""

import copy
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from google.protobuf.message import Message

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Connection
from caisson_scheduler.db import RacedError

KEPT_SECONDS = 24 * 3600


class IdempotencyKey(NamedTuple):
    digest: bytes
    fingerprint: bytes


class PriorCall(NamedTuple):
    operation_id: str
    sandbox_id: str
    result_ids: list[str]


def identify(scope: str, key: str, message: Message) -> IdempotencyKey | None:
    if not key:
        return None
    # A repeat may have less time left than the call that it repeats.
    if "wait_seconds" in message.DESCRIPTOR.fields_by_name:
        message = copy.copy(message)
        message.ClearField("wait_seconds")
    body = message.DESCRIPTOR.full_name.encode() + message.SerializeToString(deterministic=True)
    return IdempotencyKey(digest(scope, key), hashlib.sha256(body).digest())


def digest(scope: str, key: str) -> bytes:
    return hashlib.sha256(f"{scope} {key}".encode()).digest()


async def find(connection: Connection, key: IdempotencyKey) -> PriorCall | None:
    row = await connection.fetchrow("SELECT * FROM requests WHERE key = $1", key.digest)
    if row is None:
        return None
    if row["fingerprint"] != key.fingerprint:
        raise CaissonError(
            Reason.INVALID_ARGUMENT,
            "This idempotency key was used for a different request. Use a new key for each.",
        )
    return PriorCall(row["operation_id"], row["sandbox_id"], row["result_ids"])


async def note(
    connection: Connection,
    key: IdempotencyKey | None,
    operation_id: str,
    sandbox_id: str,
    result_ids: Sequence[str],
) -> None:
    if key and not await connection.fetchval(
        """INSERT INTO requests (key, fingerprint, operation_id, sandbox_id, result_ids)
        VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING RETURNING true""",
        *key,
        operation_id,
        sandbox_id,
        result_ids,
    ):
        raise RacedError


async def forget(connection: Connection, operation_id: str) -> None:
    await connection.execute("DELETE FROM requests WHERE operation_id = $1", operation_id)


async def prune(connection: Connection) -> None:
    await connection.execute(
        "DELETE FROM requests WHERE create_time < now() - make_interval(secs => $1)", KEPT_SECONDS
    )
