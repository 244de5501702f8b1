"""Which worker gets which key, and which objects it may read unencrypted."""

import asyncio
import shutil

import pytest

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import open_database
from caisson_scheduler.db import MIGRATIONS, SCHEMA, object_keys
from tests.scheduler.cluster import eventually, refused


async def key(scheduler, worker_id="one", **purpose):
    return await scheduler.call("GetStoreKey", worker_id=worker_id, **purpose)


async def gets(scheduler, worker_id="one", **purpose):
    try:
        return bool((await key(scheduler, worker_id, **purpose)).secret)
    except CaissonError as error:
        assert error.reason == Reason.PERMISSION_DENIED
        return False


async def plain(scheduler, *object_ids):
    return [(await scheduler.call("MayBePlain", object_id=each)).plain for each in object_ids]


async def test_a_worker_gets_a_key_only_while_it_has_work_of_that_tenant(cluster):
    await cluster.add_worker("two")
    scheduler = await cluster.scheduler()
    box = await scheduler.create(caller="acme/team")
    own, other = box.worker_id, {"one": "two", "two": "one"}[box.worker_id]
    await scheduler.snapshot(box)
    (stored,) = cluster.worker.objects
    given = await key(scheduler, own, object_id=stored)
    purposes = [{"object_id": stored}, {"key_id": given.key_id}, {"build_scope": "acme/ci"}]
    for purpose in purposes:
        assert await key(scheduler, own, **purpose) == given
        assert not await gets(scheduler, other, **purpose)
    assert not await gets(scheduler, own, build_scope="rival")
    assert not await gets(scheduler, own, object_id="unknown")
    assert (await key(scheduler, other, shared=True)).secret not in (b"", given.secret)

    await scheduler.do("Suspend", box)
    assert not any([await gets(scheduler, own, **purpose) for purpose in purposes])
    own = (await scheduler.do("Resume", box)).worker_id
    assert await gets(scheduler, own, key_id=given.key_id)
    await scheduler.do("Delete", box)
    assert not await gets(scheduler, own, key_id=given.key_id)


async def test_a_worker_that_was_given_up_gets_no_tenants_key(cluster, scheduler):
    await scheduler.create(caller="acme")
    assert await gets(scheduler, build_scope="acme")
    await cluster.sql("UPDATE workers SET lost_time = now()")
    assert not await gets(scheduler, build_scope="acme")


async def test_a_key_is_lent_for_as_long_as_a_volume_is_formatted(scheduler, worker):
    gate = worker.gate("FormatVolume")
    making = asyncio.create_task(scheduler.call("CreateVolume", caller="acme", name="work"))
    await gate.reached.wait()
    (revision,) = worker.objects
    assert await gets(scheduler, object_id=revision)
    gate.open()
    await making
    assert not await gets(scheduler, object_id=revision)


async def test_a_sandbox_from_another_tenants_snapshot_brings_both_keys(scheduler):
    box = await scheduler.create(caller="acme")
    snapshot = await scheduler.snapshot(box)
    await scheduler.do("Delete", box)
    copy = await scheduler.create(template=snapshot.id, scope="rival")
    await scheduler.call("DeleteSnapshot", snapshot=snapshot.id)
    assert [await gets(scheduler, build_scope=s) for s in ("acme", "rival", "third")] == [1, 1, 0]
    await scheduler.do("Delete", copy)
    assert not await gets(scheduler, build_scope="acme")


@pytest.mark.parametrize("which", [{"scope": "acme"}, {"shared": True}])
async def test_after_a_rotation_writes_take_the_new_key_and_the_old_still_reads(scheduler, which):
    await scheduler.create(caller="acme")
    purpose = {"build_scope": which.get("scope", "")}
    old = await key(scheduler, **purpose)
    assert (await scheduler.call("RotateDataKey", **which)).version == 2
    await scheduler.restart()
    new = await key(scheduler, **purpose)
    assert new.key_id[:8] == old.key_id[:8] and new.secret != old.secret
    assert await key(scheduler, key_id=old.key_id) == old
    with refused(Reason.NOT_FOUND, "never made"):
        await key(scheduler, key_id=new.key_id[:-1] + b"\3")
    with refused(Reason.INVALID_ARGUMENT, "shares the key of acme"):
        await scheduler.call("RotateDataKey", scope="acme/team")


async def test_only_what_an_earlier_release_wrote_may_be_plain(cluster, worker, tmp_path):
    for script in MIGRATIONS.glob("*.sql"):
        if script.name < "015":
            shutil.copy(script, tmp_path)
    async with open_database(cluster.url, SCHEMA, tmp_path) as old, old.connection() as connection:
        await connection.execute(
            """INSERT INTO objects (id) VALUES ('old');
            INSERT INTO volumes (id, name, scope, size_mib, revision_id)
            VALUES ('v', 'old', 'acme/team', 16, 'old')"""
        )
    scheduler = await cluster.scheduler()

    async def write_some(name):
        before = set(worker.objects)
        await scheduler.call("CreateVolume", name=name)
        box = await scheduler.create(volumes=[{"volume": name, "path": "/data"}])
        await scheduler.snapshot(box)
        await scheduler.do("Suspend", box)
        written = await cluster.sql("SELECT id FROM objects WHERE id <> 'old'")
        return [row[0] for row in written if row[0] not in before]

    assert await plain(scheduler, "old", "unknown", "") == [True, False, False]
    assert set(await plain(scheduler, *await write_some("new"))) == {False}
    query = scheduler.runner.database.query
    (listed,) = await query(object_keys.list_plain, "", 10)
    assert listed == ("old", "acme")
    await query(object_keys.mark_encrypted, listed)
    assert await plain(scheduler, "old") == [False]

    worker.encrypts = False
    await scheduler.heartbeat()
    await write_some("older")
    await eventually(lambda: query(object_keys.list_plain, "", 10))
