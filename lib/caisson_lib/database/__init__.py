"""PostgreSQL for the services that own a schema: a pool that follows the primary."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeAlias, TypeVar
from urllib.parse import quote

import asyncpg
from prometheus_client import Metric

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.tasks import Tasks
from caisson_lib.database.failures import CannotConnectError, outages_as_errors
from caisson_lib.database.migrations import migrate
from caisson_lib.database.primary import DedicatedConnection, Primary, ping
from caisson_lib.model.roles import SUPERUSER, role_of
from caisson_lib.observability.metrics import gauge, gauges, reporting
from caisson_lib.observability.readiness import ready_while
from caisson_lib.settings import Settings

log = logging.getLogger(__name__)
P = ParamSpec("P")
T = TypeVar("T")

if TYPE_CHECKING:
    Connection: TypeAlias = asyncpg.pool.PoolConnectionProxy[asyncpg.Record]
else:
    Connection = asyncpg.Connection

_STATEMENT_SECONDS = 120
_WATCH_SECONDS = 2
_RETRY_SECONDS = 0.5
# The pool's size, and the seconds for which it keeps an idle connection.
_DIRECT = 16, 300
# Each client holds one of a pooler's connections even while idle, and PgBouncer's default is 20.
_POOLED = 8, 1
# The SQLSTATEs with which a trigger refuses a write. Its message is written for the caller.
_REFUSALS = {"QU001": Reason.QUOTA_EXCEEDED, "WS001": Reason.WRONG_STATE}


def database_url(settings: Settings, service: str = "") -> str:
    """As that service logs in, or else as the operator does."""
    role, folder = role_of(service) if service else SUPERUSER, settings.home.runtime / "postgres"
    private = f"postgresql://{role}@/postgres?host={quote(str(folder))}"
    return settings.outside_database(service) or private


class Database:
    """Connections whose search path is one service's schema. An outage is UNAVAILABLE."""

    def __init__(self, primary: Primary, pool: "asyncpg.Pool[asyncpg.Record]") -> None:
        self._primary, self._pool = primary, pool
        self.is_up = True
        self._cause = ""

    @asynccontextmanager
    async def connection(self) -> AsyncIterator[Connection]:
        """Session state, such as LISTEN or a session lock, is not reset: undo it yourself."""
        with self._translated():
            async with self._pool.acquire(timeout=30) as connection:
                yield connection

    async def query(
        self, sql: Callable[Concatenate[Connection, P], Awaitable[T]], *args: P.args, **kw: P.kwargs
    ) -> T:
        """Calls a function of a service's `db` on a connection, outside any transaction."""
        async with self.connection() as connection:
            return await sql(connection, *args, **kw)

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[Connection]:
        async with self.connection() as connection, connection.transaction():
            yield connection

    @asynccontextmanager
    async def session(self) -> AsyncIterator[DedicatedConnection]:
        """A connection of its own, which a failover ends. Use it at least every few seconds."""
        with self._translated():
            async with self._primary.session(pinged=True) as connection:
                yield connection

    async def watch(self) -> None:
        """Runs until the primary is lost. A service that only reads would not notice otherwise."""
        with suppress(CaissonError):
            async with self.session() as connection:
                while True:
                    await ping(connection)
                    if self._cause:
                        log.info("found the database")
                    self.is_up, self._cause = True, ""
                    await asyncio.sleep(_WATCH_SECONDS)
        self.is_up = False

    async def metrics(self) -> list[Metric]:
        idle = self._pool.get_idle_size()
        pool = {"idle": idle, "busy": self._pool.get_size() - idle}
        answered = False
        with suppress(CaissonError, TimeoutError):
            async with asyncio.timeout(2), self.connection() as connection:
                await ping(connection)
                answered = True
        return [
            gauge("database_up", "1 if a writable PostgreSQL answered in 2 seconds.", answered),
            gauges("database_connections", "Connections in the pool.", "state", pool),
        ]

    @contextmanager
    def _translated(self) -> Iterator[None]:
        with outages_as_errors():
            try:
                yield
            except CannotConnectError as error:
                if str(error) != self._cause:
                    self._cause = str(error)
                    log.warning("cannot connect to the database", extra={"error": self._cause})
                raise
            except asyncpg.ReadOnlySQLTransactionError:
                self._primary.disconnect()
                raise
            except asyncpg.PostgresError as error:
                if not (reason := _REFUSALS.get(getattr(error, "sqlstate", ""))):
                    raise
                raise CaissonError(reason, error.args[0]) from None


async def _no_reset(connection: object) -> None:
    """Saves the round trip that asyncpg would spend on every release."""


@asynccontextmanager
async def open_database(url: str, schema: str, migrations: Path) -> AsyncIterator[Database]:
    """Waits for PostgreSQL, and migrates the schema. It exits on what waiting cannot mend."""
    primary = await _wait_for(url, schema)
    size, idle_seconds = _POOLED if primary.is_pooled else _DIRECT
    async with (
        asyncpg.create_pool(
            min_size=0,
            max_size=size,
            max_inactive_connection_lifetime=idle_seconds,
            connect=lambda *_, **__: primary.connect(command_timeout=_STATEMENT_SECONDS),
            reset=_no_reset,
        ) as pool,
        Tasks() as tasks,
    ):
        database = Database(primary, pool)
        tasks.every(_RETRY_SECONDS, database.watch)
        while True:
            try:
                async with database.connection() as connection:
                    await migrate(connection, schema, migrations)
                break
            except CaissonError as error:
                log.warning("waiting for the database", extra={"error": error.message})
                await asyncio.sleep(_RETRY_SECONDS)
        try:
            with reporting(database.metrics), ready_while(lambda: database.is_up):
                yield database
        finally:
            pool.terminate()


async def _wait_for(url: str, schema: str) -> Primary:
    while True:
        try:
            primary = await Primary.find(url, schema)
            break
        except CannotConnectError as error:
            if error.lasting:
                raise SystemExit(str(error)) from None
            log.warning("waiting for the database", extra={"error": str(error)})
            await asyncio.sleep(_RETRY_SECONDS)
    for note in primary.url.notes:
        log.warning("of database_url", extra={"note": note})
    return primary
