import asyncio
import os
import pwd
import signal
import traceback
from pathlib import Path

import asyncpg
import pytest

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import open_database
from tests.support.installation import wait_for


@pytest.fixture
def migrations(tmp_path):
    (tmp_path / "001_notes.sql").write_text("CREATE TABLE notes (n serial, text text)")
    return tmp_path


async def notes(url, migrations, schema="one"):
    async with open_database(url, schema, migrations) as database, database.connection() as sql:
        return [row[0] for row in await sql.fetch("SELECT text FROM notes ORDER BY n")]


def add_note(migrations, number, text):
    (migrations / f"{number}_note.sql").write_text(f"INSERT INTO notes (text) VALUES ('{text}')")


async def test_each_migration_runs_once_and_in_order_whoever_races(database_url, migrations):
    add_note(migrations, 10, "ten")
    add_note(migrations, 9, "nine")
    results = await asyncio.gather(*(notes(database_url, migrations) for _ in range(4)))
    assert results == [["nine", "ten"]] * 4
    add_note(migrations, 11, "eleven")
    assert await notes(database_url, migrations) == ["nine", "ten", "eleven"]


async def test_schemas_do_not_share_migrations(database_url, migrations):
    add_note(migrations, 2, "two")
    for schema in ("one", "other"):
        assert await notes(database_url, migrations, schema) == ["two"]


async def test_a_failed_upgrade_changes_nothing(database_url, migrations):
    await notes(database_url, migrations)
    add_note(migrations, 2, "two")
    (migrations / "3_broken.sql").write_text("NONSENSE")
    with pytest.raises(asyncpg.PostgresSyntaxError):
        await notes(database_url, migrations)
    for name in ("2_note.sql", "3_broken.sql"):
        (migrations / name).unlink()
    assert await notes(database_url, migrations) == []


async def test_an_older_release_refuses_newer_data(database_url, migrations):
    add_note(migrations, 2, "two")
    await notes(database_url, migrations)
    (migrations / "2_note.sql").unlink()
    with pytest.raises(SystemExit, match="Upgrade Caisson"):
        await notes(database_url, migrations)


async def test_a_killed_server_is_unavailable_and_then_has_all_that_was_committed(
    postgres, database_url, migrations
):
    async def count():
        async with database.connection() as sql:
            return await sql.fetchval("SELECT count(*) FROM notes")

    async with open_database(database_url, "one", migrations) as database:
        async with database.transaction() as sql:
            await sql.execute("INSERT INTO notes (text) VALUES ('kept')")
        postgres.kill()
        try:
            with pytest.raises(CaissonError) as outage:
                for _ in range(600):
                    await count()
                    await asyncio.sleep(0.1)
        finally:
            await asyncio.to_thread(postgres.start)
        assert outage.value.reason == Reason.UNAVAILABLE
        assert await count() == 1


@pytest.mark.parametrize("turns", range(5))
async def test_an_idle_connection_that_the_server_ended_is_an_outage_at_any_moment(
    database_url, migrations, turns
):
    """The parting error and the end of file arrive in different turns of the event loop."""
    async with open_database(database_url, "one", migrations) as database:
        with pytest.raises(CaissonError) as outage:
            async with database.connection() as sql:
                os.kill(pid := sql.get_server_pid(), signal.SIGTERM)
                wait_for(lambda: not Path(f"/proc/{pid}").exists(), "the backend to end")
                for _ in range(turns):
                    await asyncio.sleep(0)
                await sql.fetchval("SELECT 1")
        assert outage.value.reason == Reason.UNAVAILABLE


def test_the_server_is_unprivileged_and_its_socket_is_for_root_alone(postgres):
    assert Path(f"/proc/{postgres.process.pid}").stat().st_uid == pwd.getpwnam("postgres").pw_uid
    assert postgres.home.runtime.stat().st_mode & 0o777 == 0o700
    assert postgres.home.runtime.stat().st_uid == 0


@pytest.mark.parametrize("password", ["hunter2/x", "hunter2#x", "x?hunter2"])
async def test_a_malformed_url_is_named_and_not_quoted(migrations, password):
    with pytest.raises(SystemExit, match="percent-encode") as caught:
        await notes(f"postgresql://user:{password}@127.0.0.1:1/db", migrations)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
