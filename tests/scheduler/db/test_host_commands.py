"""`caisson cluster migrate` and `hold`."""

import asyncio
import os
from asyncio.subprocess import PIPE

import pytest

from caisson_scheduler.db import objects
from tests.scheduler.cluster import eventually
from tests.support.installation import CAISSON


@pytest.fixture
def command(cluster, tmp_path):
    def start(*arguments, url=cluster.url):
        env = {"CAISSON_HOME": str(tmp_path), "CAISSON_DATABASE_URL": url, "PATH": os.defpath}
        return asyncio.create_subprocess_exec(
            CAISSON, "cluster", *arguments, env=env, stdin=PIPE, stdout=PIPE, stderr=PIPE
        )

    return start


async def outcome(process):
    _, said = await process.communicate(b"")
    return process.returncode, said.decode()


async def test_a_hold_spares_objects_until_its_command_ends(cluster, scheduler, worker, command):
    await scheduler.call("CreateVolume", name="work")
    hold = await command("hold", "sh", "-c", "echo begun; cat; exit 3")
    await hold.stdout.readline()
    await scheduler.call("DeleteVolume", name="work")
    async with scheduler.runner.database.transaction() as connection:
        assert await objects.mark_garbage(connection, 10) == 0
    assert len(await cluster.sql("SELECT * FROM objects")) == len(worker.objects) == 1
    assert await outcome(hold) == (3, "")
    await eventually(lambda: not worker.objects)


async def test_a_hold_that_broke_fails_its_backup(cluster, command):
    hold = await command("hold", "sh", "-c", "echo begun; cat")
    await hold.stdout.readline()
    await cluster.sql(
        "SELECT pg_terminate_backend(pid, 60000) FROM pg_locks WHERE locktype = 'advisory'"
    )
    status, said = await outcome(hold)
    assert status == 1 and "Take it again" in said


async def test_migrate_makes_the_schemas_and_refuses_newer_ones(cluster, postgres, command):
    cluster.url = postgres.new_database()
    assert (await outcome(await command("migrate", url=cluster.url)))[0] == 0
    assert not await cluster.sql("SELECT FROM scheduler.sandboxes, vault.members")
    await cluster.sql("INSERT INTO scheduler.migrations VALUES (999)")
    status, said = await outcome(await command("migrate", url=cluster.url))
    assert status == 1 and "version 999" in said


async def test_a_malformed_url_is_named_and_not_quoted(command):
    status, said = await outcome(await command("migrate", url="postgres://me:hunter2/x@127.0.0.1"))
    assert status == 1 and "Check database_url" in said and "hunter2" not in said
