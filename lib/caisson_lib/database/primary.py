"""Connections to whichever host of `database_url` takes writes, and to no other."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar
from urllib.parse import urlencode

import asyncpg

from caisson_lib.database.failures import FAILURES, CannotConnectError, explain
from caisson_lib.database.tls import tls_context
from caisson_lib.database.url import DatabaseHost, UrlError, parse_url

if TYPE_CHECKING:
    DedicatedConnection: TypeAlias = asyncpg.Connection[asyncpg.Record]
else:
    DedicatedConnection = asyncpg.Connection

T = TypeVar("T")

PING_SECONDS = 10
_IS_READ_ONLY = "current_setting('transaction_read_only')::boolean"
# A host that dies closes no connection, and its locks would be held for hours.
_KEEPALIVES = {
    "tcp_keepalives_idle": "5",
    "tcp_keepalives_interval": "5",
    "tcp_keepalives_count": "3",
    "tcp_user_timeout": "20000",
}
# Behind a pooler those probe only the pooler, so silence has to stand for death.
_SILENCE = {"idle_in_transaction_session_timeout": "60s"}
_SILENCE_IF_PINGED = {"idle_session_timeout": "30s"}
_FOR_THE_DRIVER = (
    *("passfile", "krbsrvname", "gsslib", "sslnegotiation", "sslcert", "sslkey", "sslpassword"),
    *("ssl_min_protocol_version", "ssl_max_protocol_version"),
)


async def ping(
    connection: "DedicatedConnection | asyncpg.pool.PoolConnectionProxy[asyncpg.Record]",
) -> None:
    """Fails unless its server answers, and still takes writes."""
    if await connection.fetchval(f"SELECT {_IS_READ_ONLY}", timeout=PING_SECONDS):
        raise asyncpg.ReadOnlySQLTransactionError("the server is read-only")


class Primary:
    def __init__(self, url: str, schema: str) -> None:
        try:
            self.url = parse_url(url, os.environ)
        except UrlError as error:
            raise CannotConnectError(str(error), lasting=True) from None
        self._schema = schema
        self._hosts = list(self.url.hosts)
        self._connections: set[DedicatedConnection] = set()
        # Its start time tells one server from another at the same address.
        self._server: object = None
        self.is_pooled = False

    @classmethod
    async def find(cls, url: str, schema: str) -> Self:
        """Also learns whether a pooler is in the way, and refuses one that holds no session."""
        primary = cls(url, schema)
        primary.is_pooled = await primary._at_any_host(primary._check)
        return primary

    async def connect(self, *, pinged: bool = False, **options: Any) -> DedicatedConnection:
        """One that is `pinged` may be ended after half a minute's silence."""
        settings = {"search_path": self._schema} | _KEEPALIVES
        if self.is_pooled:
            settings |= _SILENCE | (_SILENCE_IF_PINGED if pinged else {})
        return await self._at_any_host(lambda host: self._connect(host, settings, options))

    @asynccontextmanager
    async def session(self, *, pinged: bool) -> AsyncIterator[DedicatedConnection]:
        timeout = PING_SECONDS if pinged else None
        connection = await self.connect(pinged=pinged, command_timeout=timeout)
        try:
            yield connection
        finally:
            connection.terminate()

    def disconnect(self) -> None:
        """Ends every connection, with its locks, its listeners and any statement that waits."""
        while self._connections:
            self._connections.pop().terminate()

    async def _at_any_host(self, attempt: Callable[[DatabaseHost], Awaitable[T]]) -> T:
        failures = []
        for host in list(self._hosts):
            try:
                async with asyncio.timeout(self.url.connect_seconds):
                    return await attempt(host)
            except (*FAILURES, UrlError, UnicodeError) as error:
                failures.append(explain(host, error))
                self._hosts.remove(host)
                self._hosts.append(host)
        causes = " ".join(sorted(set(map(str, failures))))
        raise CannotConnectError(causes, lasting=all(each.lasting for each in failures))

    async def _connect(
        self, host: DatabaseHost, settings: dict[str, str], options: Any
    ) -> DedicatedConnection:
        connection = await self._log_in(host, **options)
        try:
            # Not as startup parameters, which PgBouncer refuses. An old server lacks some.
            server, is_read_only, _ = await connection.fetchrow(  # type: ignore[misc]
                f"""SELECT pg_postmaster_start_time(), {_IS_READ_ONLY},
                    count(set_config(name, value, false))
                FROM unnest($1::text[], $2::text[]) AS wanted (name, value)
                WHERE current_setting(name, true) IS NOT NULL""",
                list(settings),
                list(settings.values()),
            )
            if is_read_only:
                raise asyncpg.ReadOnlySQLTransactionError("the server is read-only")
        except BaseException:
            connection.terminate()
            raise
        if server != self._server:
            self.disconnect()
            self._server = server
        self._connections = {each for each in self._connections if not each.is_closed()}
        self._connections.add(connection)
        return connection

    async def _check(self, host: DatabaseHost) -> bool:
        """It leaves no setting or named statement, which would reach a pooler's other clients."""
        query = "SELECT pg_backend_pid()"
        opened = [await self._log_in(host, statement_cache_size=0)]
        try:
            await ping(opened[0])
            if await opened[0].fetchval(query) == opened[0].get_server_pid():
                return False
            opened.append(await self._log_in(host, statement_cache_size=0))
            one, other = [{await each.fetchval(query) for _ in range(3)} for each in opened]
        finally:
            for each in opened:
                each.terminate()
        if len(one) > 1 or len(other) > 1 or one == other:
            raise UrlError(
                f"The pooler at {host} shares connections between clients, and Caisson holds "
                "session locks. Set pool_mode = session, or name the database in database_url."
            )
        return True

    async def _log_in(self, host: DatabaseHost, **options: Any) -> DedicatedConnection:
        given = self.url.parameters
        tls: Any = host.sslmode
        if host.sslmode != "disable":
            context = await asyncio.to_thread(tls_context, host.sslmode, given)
            # asyncpg falls back to plain text only with a context of its own.
            tls = host.sslmode if host.sslmode in ("allow", "prefer") else context
        passed = {name: given[name] for name in _FOR_THE_DRIVER if name in given}
        connection: DedicatedConnection = await asyncpg.connect(
            f"postgresql://?{urlencode(passed)}",
            host=host.name,
            port=host.port,
            user=given.get("user"),
            password=given.get("password"),
            database=given.get("dbname"),
            ssl=tls,
            server_settings=dict(self.url.server_settings),
            timeout=self.url.connect_seconds,
            **options,
        )
        return connection
