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


async def scope_changed(connection: Connection, scope: str) -> None:
    await connection.execute("SELECT pg_notify($1, $2)", _CHANNEL, f"scope:{scope}")


async def sandbox_changed(connection: Connection, sandbox_id: str) -> None:
    await connection.execute("SELECT pg_notify($1, $2)", _CHANNEL, f"sandbox:{sandbox_id}")


async def ping(connection: Connection, timeout: float) -> None:
    await connection.execute("SELECT", timeout=timeout)


@asynccontextmanager
async def listening(
    connection: Connection, notify: Callable[[Notification], None]
) -> AsyncIterator[None]:
    """The connection is closed afterwards, as one that has failed could not stop listening."""

    def on_notify(_connection: object, _pid: int, _channel: str, payload: object) -> None:
        kind, _, name = str(payload).partition(":")
        notify(Notification(kind == "scope", name))

    try:
        await connection.add_listener(_CHANNEL, on_notify)
        yield
    finally:
        with suppress(asyncpg.InterfaceError):  # The pool has already taken it back.
            connection.terminate()
