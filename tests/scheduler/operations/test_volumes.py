import asyncio
import json
import shutil

import pytest

from caisson_lib.base.errors import Reason
from caisson_lib.database import open_database
from caisson_scheduler.db import MIGRATIONS, SCHEMA, volumes
from tests.scheduler.cluster import eventually, refused
from tests.scheduler.stand_ins import LOST, Machine

WRITE = [{"volume": "work", "path": "/data"}]
READ = [{"volume": "work", "path": "/data", "read_only": True}]


@pytest.fixture
async def writer(scheduler, worker):
    await scheduler.call("CreateVolume", name="work")
    box = await scheduler.create(volumes=WRITE)
    worker.machines[box.id].volumes["/data"] = "written"
    return box


async def contents(scheduler, worker):
    reader = await scheduler.create(volumes=READ)
    return worker.machines[reader.id].volumes["/data"]


def data(worker, box):
    return worker.machines[box.id].volumes["/data"]


def write(worker, box, text):
    worker.machines[box.id].volumes["/data"] = text


async def attached(scheduler):
    volume = (await scheduler.call("GetVolume", name="work")).volume
    return volume.writer_id, set(volume.reader_ids)


async def storage(scheduler):
    return (await scheduler.call("GetUsage", scope="/")).usage.held.storage_mib


def revisions(worker):
    return sorted(each for each in worker.objects.values() if isinstance(each, str))


async def test_a_volume_has_one_writer(cluster, scheduler, worker, writer):
    await scheduler.do("Suspend", writer)
    for call in (scheduler.create(volumes=WRITE), scheduler.call("DeleteVolume", name="work")):
        with refused(Reason.WRONG_STATE, writer.id):
            await call
    await scheduler.do("Delete", writer)
    await eventually(lambda: list(worker.objects.values()) == ["written"])
    await scheduler.call("DeleteVolume", name="work")
    await cluster.is_empty()


async def test_a_reader_keeps_its_revision_and_blocks_no_writer(scheduler, worker, writer):
    bare = await scheduler.snapshot(await scheduler.create())
    await scheduler.call("SaveVolume", name="work")
    reader = await scheduler.create(template=bare.id, volumes=READ)
    await scheduler.do("Suspend", reader)
    before = await storage(scheduler)
    for text in ("second", "third"):
        write(worker, writer, text)
        await scheduler.do("Delete", writer)
        writer = await scheduler.create(volumes=WRITE)
    await eventually(lambda: revisions(worker) == ["third", "written"])
    assert await storage(scheduler) == before + 1024

    # Each of these stores or fetches the reader's own contents, and none touches the volume.
    for verb in ("Resume", "Suspend", "Rollback"):
        await scheduler.do(verb, reader)
    (fork,) = await scheduler.fork(reader)
    assert (data(worker, reader), data(worker, fork)) == ("written", "written")
    assert await attached(scheduler) == (writer.id, {reader.id, fork.id})
    for box in (reader, fork):
        await scheduler.do("Delete", box)
    await eventually(lambda: revisions(worker) == ["third"])
    assert await storage(scheduler) == before - 4608
    assert await contents(scheduler, worker) == "third"


async def test_a_full_quota_stops_copies_but_no_save(scheduler, worker, writer):
    await scheduler.create(volumes=READ)
    held = await storage(scheduler)
    await scheduler.call("SetQuota", scope="/", quota={"storage_mib": held + 4608 + 1023})
    with refused(Reason.QUOTA_EXCEEDED):
        await scheduler.fork(writer)
    await scheduler.call("SetQuota", scope="/", quota={"storage_mib": held + 4608 + 1024})
    (fork,) = await scheduler.fork(writer)
    await scheduler.do("Suspend", writer)
    await scheduler.do("Delete", fork)
    assert await storage(scheduler) == held + 1024


async def test_of_racing_creates_one_wins(scheduler, worker):
    def once(results):
        return sum(not isinstance(result, Exception) for result in results) == 1

    made = (scheduler.call("CreateVolume", name="work") for _ in range(4))
    assert once(await asyncio.gather(*made, return_exceptions=True))
    await eventually(lambda: len(worker.objects) == 1)
    boxes = (scheduler.create(volumes=WRITE) for _ in range(4))
    assert once(await asyncio.gather(*boxes, return_exceptions=True))


async def test_a_key_makes_one_volume(scheduler):
    made = (scheduler.call("CreateVolume", name="work", idempotency_key="k") for _ in range(3))
    first, *others = await asyncio.gather(*made)
    assert others == [first] * 2
    with refused(Reason.ALREADY_EXISTS):
        await scheduler.call("CreateVolume", name="work")


async def test_a_repeat_that_the_first_call_overtakes_gets_the_same_volume(scheduler, monkeypatch):
    check = volumes.check_name_free
    waiting, overtaken = asyncio.Event(), asyncio.Event()

    async def late_check(*args):
        if not waiting.is_set():
            waiting.set()
            await overtaken.wait()
        await check(*args)

    monkeypatch.setattr(volumes, "check_name_free", late_check)
    late = asyncio.create_task(scheduler.call("CreateVolume", name="work", idempotency_key="k"))
    await waiting.wait()
    first = await scheduler.call("CreateVolume", name="work", idempotency_key="k")
    overtaken.set()
    assert await late == first


async def test_copies_of_a_writer_have_private_copies(cluster, scheduler, worker, writer):
    snapshot = await scheduler.snapshot(writer)
    (fork,) = await scheduler.fork(writer)
    write(worker, writer, "later")
    copies = [fork, await scheduler.create(template=snapshot.id)]
    assert await attached(scheduler) == (writer.id, set())
    await scheduler.do("Delete", writer)
    copies += [await scheduler.create(template=snapshot.id), *await scheduler.fork(fork)]
    assert not writer.volumes[0].private_copy
    for copy in copies:
        (mount,) = copy.volumes
        assert (mount.private_copy, mount.read_only, data(worker, copy)) == (True, False, "written")
        assert "private copy of 'work'" in (await scheduler.events(sandbox_id=copy.id))[0].detail
        write(worker, copy, "private")
        await scheduler.do("Suspend", copy)
        await scheduler.do("Resume", copy)
        assert data(worker, copy) == "private"
        await scheduler.do("Delete", copy)
    await eventually(lambda: revisions(worker) == ["later"])
    await scheduler.call("DeleteVolume", name="work")
    await scheduler.call("DeleteSnapshot", snapshot=snapshot.id)
    await cluster.is_empty()
    assert await storage(scheduler) == 0


async def test_a_snapshots_copy_is_never_taken_for_the_volume(scheduler, worker, writer):
    snapshot = await scheduler.snapshot(writer)
    write(worker, writer, "later")
    await scheduler.do("Delete", writer)
    with refused(Reason.INVALID_ARGUMENT, "its own copy"):
        await scheduler.create(template=snapshot.id, volumes=WRITE)
    both = await scheduler.create(template=snapshot.id, volumes=[{**READ[0], "path": "/new"}])
    assert worker.machines[both.id].volumes == {"/data": "written", "/new": "later"}
    booted = await scheduler.create(template=snapshot.id, volumes=WRITE, cold=True)
    await scheduler.do("Rollback", booted)
    assert data(worker, booted) == "later"
    assert await attached(scheduler) == (booted.id, {both.id})


async def test_a_rollback_undoes_only_the_writers_own_writes(scheduler, worker, writer):
    snapshot = await scheduler.snapshot(writer)
    (fork,) = await scheduler.fork(writer)
    write(worker, writer, "mistake")
    await scheduler.do("Suspend", writer)
    await scheduler.do("Rollback", writer)
    assert data(worker, writer) == "written"
    assert "volume 'work' went back too" in (await scheduler.events())[-1].detail

    write(worker, fork, "the fork's work")
    await scheduler.do("Rollback", writer, snapshot=(await scheduler.snapshot(fork)).id)
    await scheduler.do("Delete", writer)
    successor = await scheduler.create(volumes=WRITE)
    with refused(Reason.WRONG_STATE, "changed by others"):
        await scheduler.do("Rollback", successor, snapshot=snapshot.id)
    assert data(worker, successor) == "the fork's work"


@pytest.mark.parametrize("before", ["Resume", "Pause", "Suspend"])
async def test_no_rollback_undoes_a_save(scheduler, worker, writer, before):
    await scheduler.snapshot(writer)
    write(worker, writer, "saved")
    state = (await scheduler.do(before, writer)).state
    await scheduler.call("SaveVolume", name="work")
    assert (await scheduler.do("Get", writer)).state == state
    assert await contents(scheduler, worker) == "saved"
    with refused(Reason.WRONG_STATE, "--cold"):
        await scheduler.do("Rollback", writer)
    later = await scheduler.snapshot(writer)
    await scheduler.do("Rollback", writer)
    await scheduler.call("DeleteSnapshot", snapshot=later.id)
    write(worker, writer, "unsaved")
    await scheduler.do("Rollback", writer, cold=True)
    assert data(worker, writer) == "unsaved"


@pytest.mark.parametrize(
    ("loss", "left", "said"),
    [(None, "new", "stays"), ("vm", "new", "power cut"), ("disks", "", "as last saved")],
)
async def test_a_rollback_leaves_a_volume_that_the_snapshot_lacks(
    scheduler, worker, loss, left, said
):
    await scheduler.call("CreateVolume", name="work")
    bare = await scheduler.snapshot(await scheduler.create())
    box = await scheduler.create(template=bare.id, volumes=WRITE)
    write(worker, box, "new")
    if loss:
        worker.machines[box.id].state = LOST
        await scheduler.reaches(box, "lost")
    if loss == "disks":
        del worker.machines[box.id]
    await scheduler.do("Rollback", box)
    assert data(worker, box) == left
    assert said in (await scheduler.events())[-1].detail


async def test_a_volume_counts_the_operations_that_may_undo_a_write(scheduler, worker, writer):
    async def rewinds():
        return (await scheduler.call("GetVolume", name="work")).volume.rewinds

    await scheduler.snapshot(writer)
    (fork,) = await scheduler.fork(writer)
    await scheduler.do("Rollback", fork)
    for verb in ("Suspend", "Resume", "Delete"):
        await scheduler.do(verb, writer)
    assert await rewinds() == 0
    writer = await scheduler.create(volumes=WRITE)
    await scheduler.snapshot(writer)
    await scheduler.do("Rollback", writer)
    assert await rewinds() == 1
    await scheduler.do("Delete", writer, discard_volume_changes=True)
    assert await rewinds() == 2


async def test_a_delete_that_cannot_save_the_volume_deletes_nothing(scheduler, worker, writer):
    worker.fail("DestroyMachine", Reason.DISK_FULL)
    with refused(Reason.DISK_FULL):
        await scheduler.do("Delete", writer)
    assert await scheduler.state(writer) == "running"
    await scheduler.do("Delete", writer)
    assert await contents(scheduler, worker) == "written"


async def test_a_lost_writers_volume_is_saved_from_its_disk(scheduler, worker, writer):
    worker.machines[writer.id].state = LOST
    await scheduler.reaches(writer, "lost")
    await scheduler.do("Delete", writer)
    assert await contents(scheduler, worker) == "written"


async def test_without_the_disk_the_last_revision_stands_and_it_says_so(scheduler, worker, writer):
    await scheduler.do("Suspend", writer)
    await scheduler.do("Resume", writer)
    worker.machines.clear()
    await scheduler.do("Delete", writer)
    assert "last saved" in (await scheduler.events())[-1].detail
    assert await contents(scheduler, worker) == "written"


async def test_a_readers_snapshot_outlasts_writers_and_the_volume(scheduler, worker, writer):
    await scheduler.do("Delete", writer)
    reader = await scheduler.create(volumes=READ)
    await scheduler.snapshot(reader, name="reading")
    await scheduler.do("Rollback", reader)
    readers = [reader, await scheduler.create(template="reading", volumes=READ)]
    assert await attached(scheduler) == ("", {box.id for box in readers})
    with refused(Reason.WRONG_STATE, "does not have it"):
        await scheduler.do("Rollback", await scheduler.create(), snapshot="reading")
    for box in readers:
        await scheduler.do("Delete", box)
    writer = await scheduler.create(volumes=WRITE)
    write(worker, writer, "later")
    await scheduler.do("Delete", writer)
    await eventually(lambda: revisions(worker) == ["later"])
    after_a_writer = await scheduler.create(template="reading")
    await scheduler.call("DeleteVolume", name="work")
    for box in (after_a_writer, await scheduler.create(template="reading")):
        (mount,) = (await scheduler.do("Rollback", box)).volumes
        assert (mount.private_copy, mount.read_only, data(worker, box)) == (True, True, "written")


async def test_a_name_means_the_nearest_volume_that_the_caller_can_see(scheduler):
    for scope in ("acme/a", "acme/b"):
        await scheduler.call("CreateVolume", name="work", caller=scope)
    with refused(Reason.NOT_FOUND):
        await scheduler.create(volumes=WRITE, caller="other")
    with refused(Reason.INVALID_ARGUMENT, "both have"):
        await scheduler.create(volumes=WRITE, caller="acme")
    box = await scheduler.create(volumes=WRITE, caller="acme", scope="acme/b")
    (volume,) = (await scheduler.call("ListVolumes", caller="acme/b")).volumes
    assert volume.writer_id == box.id


async def test_a_name_given_for_one_tenant_never_finds_anothers(scheduler):
    await scheduler.call("CreateVolume", name="work", caller="acme/a")
    theirs = await scheduler.snapshot(await scheduler.create(caller="acme/a"), name="ready")
    with refused(Reason.NOT_FOUND):
        await scheduler.create(volumes=READ, caller="acme", scope="acme/b")
    with refused(Reason.TEMPLATE_NOT_FOUND):
        await scheduler.create(template="ready", caller="acme", scope="acme/b")
    box = await scheduler.create(template=theirs.id, caller="acme", scope="acme/b")
    with refused(Reason.NOT_FOUND):
        await scheduler.do("Rollback", box, snapshot="ready", caller="acme")
    await scheduler.create(template="ready", volumes=READ, caller="acme")


async def test_a_lost_writer_with_no_disk_goes_back_to_its_suspension(scheduler, worker, writer):
    worker.machines[writer.id].volumes["/data"] = "saved"
    await scheduler.do("Suspend", writer)
    await scheduler.do("Resume", writer)
    del worker.machines[writer.id]
    await scheduler.reaches(writer, "lost")
    with refused(Reason.SANDBOX_LOST, "Roll it back"):
        await scheduler.do("Resume", writer, cold=True)
    await scheduler.do("Rollback", writer)
    assert worker.machines[writer.id].volumes == {"/data": "saved"}


async def test_what_was_stored_before_readers_kept_revisions_still_works(cluster, worker, tmp_path):
    (revisions_script,) = MIGRATIONS.glob("*_revisions.sql")
    for script in MIGRATIONS.glob("*.sql"):
        if script.name < revisions_script.name:
            shutil.copy(script, tmp_path)

    def mounts(revision_id):
        return json.dumps([READ[0] | {"volume_id": "v", "revision_id": revision_id}])

    async with open_database(cluster.url, SCHEMA, tmp_path) as old, old.connection() as connection:
        await connection.execute(
            f"""INSERT INTO objects (id) VALUES ('old'), ('asleep'), ('now');
            INSERT INTO workers VALUES ('one', '', '', false, '', now(), now());
            INSERT INTO volumes (id, name, scope, size_mib, revision_id)
            VALUES ('v', 'work', '', 16, 'now');
            INSERT INTO snapshots (id, name, scope, sandbox_id, template, cpus, memory_mib,
                disk_mib, env, placeholders, mounts, image_id)
            VALUES ('s', '', '', '', 'base', 1, 512, 4096, '{{}}', '{{}}', '{mounts("gone")}',
                'old');
            INSERT INTO sandboxes (id, state, worker_id, image_id, mounts, operation, owner, scope,
                template, cpus, memory_mib, disk_mib, labels, env, secrets, parent_id, from_pool,
                policy, rights, in_vault, timers, last_worker_id, driver, emulated)
            SELECT *, '', 'base', 1, 512, 4096, '{{}}', '{{}}', '{{}}', '', false, '', '', false,
                '{{}}', '', '', false
            FROM (VALUES ('reader', 'suspended', NULL, 'asleep', '{mounts("now")}'::jsonb,
                    NULL::jsonb, NULL::integer),
                ('lost', 'lost', 'one', NULL, '[]', '{{"id": "o", "action": "salvage"}}', 99)) AS _;
            INSERT INTO attachments VALUES ('reader', 'v', true)"""
        )
    worker.objects |= {"old": ("disk", {"/data": "first"}), "asleep": ("", {"/data": "second"})}
    worker.objects["now"] = "second"
    worker.machines["lost"] = Machine(1, None, LOST, contents="its disk")
    scheduler = await cluster.scheduler()
    writer = await scheduler.create(volumes=WRITE)
    write(worker, writer, "third")
    await scheduler.do("Delete", writer)
    copy = await scheduler.create(template="s")
    reader = (await scheduler.call("ResumeSandbox", sandbox_id="reader")).sandbox
    assert (data(worker, copy), data(worker, reader)) == ("first", "second")
    assert revisions(worker) == ["second", "third"]
    await scheduler.call("ResumeSandbox", sandbox_id="lost", cold=True)
    assert worker.machines["lost"].contents == "its disk"
