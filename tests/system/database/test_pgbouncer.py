import asyncio
from contextlib import AsyncExitStack

import asyncpg
import pytest

from caisson_lib.database import open_database, primary
from tests.scheduler.cluster import eventually
from tests.support.pgbouncer import URL, pgbouncer
from tests.system.database.services import running_services

pytestmark = pytest.mark.usefixtures("emptied")


async def test_the_services_work_through_it_and_a_lock_ends_with_its_client(server, tmp_path):
    with pgbouncer(server.address):
        with pytest.raises(asyncpg.ProtocolViolationError, match="startup parameter"):
            await asyncpg.connect(URL, server_settings={"search_path": "vault"})
        async with running_services(URL, tmp_path) as services:
            assert await services.hold_their_locks()
            assert await services.hear_each_other("acme")
            await services.schedulers.pop().stop()
            await eventually(services.hold_their_locks)
    schemas = "SELECT schemaname FROM pg_tables WHERE tablename = 'migrations' ORDER BY 1"
    assert server.value(schemas).split() == ["scheduler", "vault"]


async def test_more_replicas_than_its_pool_has_room_for_take_turns(server, migrations):
    """Four at their busiest want 36 connections of its 20."""

    async def use(database):
        async with database.connection() as sql:
            await sql.execute("SELECT pg_sleep(0.1)")

    with pgbouncer(server.address):
        async with AsyncExitStack() as stack:
            enter = stack.enter_async_context
            replicas = [await enter(open_database(URL, "one", migrations)) for _ in range(4)]
            await asyncio.gather(*map(use, replicas * 16))


async def test_a_reused_server_connection_has_the_new_clients_schema(server, migrations):
    pids = []
    with pgbouncer(server.address):
        for schema in ("scheduler", "vault", "one"):
            async with (
                open_database(URL, schema, migrations) as database,
                database.connection() as sql,
            ):
                assert await sql.fetchval("SELECT current_schema") == schema
                await sql.execute("INSERT INTO notes VALUES ($1)", schema)
                assert await sql.fetchval("SELECT array_agg(text) FROM notes") == [schema]
                pids.append(server.value("SELECT pid FROM pg_stat_activity WHERE usename = 'app'"))
    assert set(pids[0].split()) <= set(pids[-1].split())


async def test_a_client_that_falls_silent_loses_its_lock(server, migrations, monkeypatch):
    """As when its machine dies: PgBouncer keeps its own connection to the server open."""
    monkeypatch.setitem(primary._SILENCE_IF_PINGED, "idle_session_timeout", "1s")
    locks = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'"
    with pgbouncer(server.address):
        async with open_database(URL, "one", migrations) as database, database.session() as sql:
            assert await sql.fetchval(f"SELECT ({locks}) FROM pg_advisory_lock(7) OFFSET 0") == 1
            await eventually(lambda: server.value(locks) == "0")


@pytest.mark.parametrize(
    "settings",
    [
        {"pool_mode": "transaction"},
        {"pool_mode": "transaction", "server_round_robin": 1},
        {"pool_mode": "statement"},
    ],
    ids=str,
)
async def test_a_mode_that_holds_no_session_is_refused_and_left_clean(server, migrations, settings):
    with pgbouncer(server.address, **settings):
        others = [await asyncpg.connect(URL, statement_cache_size=0) for _ in range(2)]
        await asyncio.gather(*(each.execute("SELECT pg_sleep(0.2)") for each in others))
        with pytest.raises(SystemExit, match="pool_mode = session"):
            async with open_database(URL, "one", migrations):
                pass
        for each in others:
            assert await each.fetchval("SELECT current_schema") == "public"
            assert not await each.fetch("SELECT FROM pg_prepared_statements")
            each.terminate()


@pytest.mark.parametrize(
    ("url", "fix"),
    [
        (URL.replace("hunter2", "hunter3"), "Check the user, the password"),
        (URL.replace("app", "stranger"), "Check the user, the password"),
        (URL + "x", "Create the database"),
        (URL + "?lock_timeout=1s", "lock_timeout. Correct or remove"),
    ],
    ids=["password", "user", "database", "parameter"],
)
async def test_its_refusals_are_no_outage(server, migrations, url, fix):
    with pgbouncer(server.address), pytest.raises(SystemExit, match=fix):
        async with asyncio.timeout(20), open_database(url, "one", migrations):
            pass
