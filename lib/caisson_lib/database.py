"""PostgreSQL for the services that own a schema: a pool, and numbered migrations."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import asyncpg
from prometheus_client import Metric

from caisson_lib.errors import CaissonError, Reason
from caisson_lib.metrics import gauge, gauges, reporting
from caisson_lib.settings import Settings

log = logging.getLogger(__name__)

if TYPE_CHECKING:
    Connection: TypeAlias = asyncpg.pool.PoolConnectionProxy[asyncpg.Record]
else:
    Connection = asyncpg.Connection

CONNECT_SECONDS = 20
# Ends the wait for a server that has vanished, as in a failover.
_STATEMENT_SECONDS = 120
_MIGRATION_SECONDS = 24 * 3600
_OUTAGES = (
    OSError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.TooManyConnectionsError,
)
# asyncpg's other errors also stand for misuse, which is a bug and not an outage. The last of these
# is an idle connection that has read the server's parting error, and not yet its end of file.
_HUNG_UP = ("closed", "released", "another operation (2) is in progress")
# The SQLSTATE with which a trigger refuses a write. Its message is written for the caller.
_OVER_QUOTA = "QU001"


def session_settings(schema: str) -> dict[str, str]:
    """A machine that dies closes no connection, and its locks would be held for hours."""
    return {
        "search_path": schema,
        "tcp_keepalives_idle": "5",
        "tcp_keepalives_interval": "5",
        "tcp_keepalives_count": "3",
        "tcp_user_timeout": "20000",
    }


def database_url(settings: Settings) -> str:
    private = f"postgresql://caisson@/postgres?host={settings.home.runtime}/postgres"
    return settings.database_url.get_secret_value() or private


@contextmanager
def outages_as_errors() -> Iterator[None]:
    try:
        yield
    except (*_OUTAGES, asyncpg.InterfaceError, asyncpg.InternalClientError) as error:
        if not isinstance(error, _OUTAGES) and not any(sign in str(error) for sign in _HUNG_UP):
            raise
        raise CaissonError(
            Reason.UNAVAILABLE,
            f"The database did not answer ({type(error).__name__}). "
            "Try again; if it lasts, run `caisson doctor`.",
        ) from None


@contextmanager
def _refusals_as_errors() -> Iterator[None]:
    try:
        yield
    except asyncpg.PostgresError as error:
        if getattr(error, "sqlstate", "") != _OVER_QUOTA:
            raise
        raise CaissonError(Reason.QUOTA_EXCEEDED, error.args[0]) from None


class Database:
    """Connections whose search path is one service's schema. An outage is UNAVAILABLE."""

    def __init__(self, pool: "asyncpg.Pool[asyncpg.Record]") -> None:
        self._pool = pool

    @asynccontextmanager
    async def connection(self) -> AsyncIterator[Connection]:
        """Session state, such as LISTEN or a session lock, is not reset: undo it yourself."""
        with outages_as_errors(), _refusals_as_errors():
            async with self._pool.acquire(timeout=30) as connection:
                yield connection

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[Connection]:
        async with self.connection() as connection, connection.transaction():
            yield connection

    async def census(self) -> list[Metric]:
        idle = self._pool.get_idle_size()
        pool = {"idle": idle, "busy": self._pool.get_size() - idle}
        answered = False
        with suppress(CaissonError, TimeoutError):
            async with asyncio.timeout(2), self.connection() as connection:
                answered = await connection.fetchval("SELECT true")
        return [
            gauge("database_up", "1 if PostgreSQL answered a query in 2 seconds.", answered),
            gauges("database_connections", "Connections in the pool.", "state", pool),
        ]


async def _no_reset(connection: object) -> None:
    """Saves the round trip that asyncpg would spend on every release."""


@asynccontextmanager
async def open_database(url: str, schema: str, migrations: Path) -> AsyncIterator[Database]:
    """Waits for PostgreSQL, and applies each `NNN_name.sql` that the schema lacks."""
    async with asyncpg.create_pool(
        url,
        min_size=0,
        max_size=16,
        server_settings=session_settings(schema),
        reset=_no_reset,
        timeout=CONNECT_SECONDS,
        command_timeout=_STATEMENT_SECONDS,
    ) as pool:
        database = Database(pool)
        while True:
            try:
                await _try_url(database)
                await _migrate(database, schema, migrations)
                break
            except CaissonError as error:
                log.warning("waiting for the database", extra={"error": error.message})
                await asyncio.sleep(0.5)
        try:
            with reporting(database.census):
                yield database
        finally:
            pool.terminate()


async def _try_url(database: Database) -> None:
    try:
        async with database.connection():
            pass
    except ValueError:
        # Its message quotes a part of the URL, which is often the password.
        raise SystemExit(
            "database_url is malformed. Write it as postgresql://USER:PASSWORD@HOST/DATABASE, and "
            "percent-encode any of @ / ? # [ ] in the password."
        ) from None


async def _migrate(database: Database, schema: str, migrations: Path) -> None:
    scripts = {int(path.name.split("_")[0]): path for path in migrations.glob("*.sql")}
    async with database.transaction() as connection:
        await connection.execute("SELECT pg_advisory_xact_lock(hashtext($1))", f"migrate {schema}")
        await connection.execute(
            f"CREATE SCHEMA IF NOT EXISTS {schema};"
            "CREATE TABLE IF NOT EXISTS migrations ("
            "version integer PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT now())"
        )
        applied = {row[0] for row in await connection.fetch("SELECT version FROM migrations")}
        if unknown := applied - scripts.keys():
            raise SystemExit(
                f"The {schema} schema is at version {max(unknown)}, which is newer than this "
                "release of Caisson. Upgrade Caisson."
            )
        for version in sorted(scripts.keys() - applied):
            await connection.execute(scripts[version].read_text(), timeout=_MIGRATION_SECONDS)
            await connection.execute("INSERT INTO migrations (version) VALUES ($1)", version)
