"""Tells other replicas of a changed policy or secret, by NOTIFY, when the change commits."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import asyncpg

from caisson_lib.database import Connection

_CHANNEL = "caisson_rights"


class Notification(NamedTuple):
    is_scope: bool
    name: str
    # The one worker that it is for, or empty for all.
    worker_id: str


async def scope_changed(connection: Connection, scope: str) -> None:
    await connection.execute("SELECT pg_notify($1, $2)", _CHANNEL, f"scope:{scope}")


async def sandbox_changed(connection: Connection, sandbox_id: str, worker_id: str) -> None:
    # Release 0.1.0 takes any kind but `scope` for a sandbox.
    payload = f"sandbox {worker_id.encode().hex()}:{sandbox_id}"
    await connection.execute("SELECT pg_notify($1, $2)", _CHANNEL, payload)


async def ping(connection: Connection, timeout: float) -> None:
    await connection.execute("SELECT", timeout=timeout)


@asynccontextmanager
async def listening(
    connection: Connection, notify: Callable[[Notification], None]
) -> AsyncIterator[None]:
    """The connection is closed afterwards, as one that has failed could not stop listening."""

    def on_notify(_connection: object, _pid: int, _channel: str, payload: object) -> None:
        kind, _, name = str(payload).partition(":")
        worker_id = bytes.fromhex(kind.partition(" ")[2]).decode()
        notify(Notification(kind == "scope", name, worker_id))

    try:
        await connection.add_listener(_CHANNEL, on_notify)
        yield
    finally:
        with suppress(asyncpg.InterfaceError):  # The pool has already taken it back.
            connection.terminate()
