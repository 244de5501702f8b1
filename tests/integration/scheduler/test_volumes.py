import asyncio

import pytest

from caisson_lib.errors import Reason
from tests.integration.scheduler.cluster import eventually, refused
from tests.integration.scheduler.stand_ins import LOST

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


async def test_one_writer_or_many_readers(cluster, scheduler, worker, writer):
    await scheduler.do("Suspend", writer)
    for call in (
        scheduler.create(volumes=WRITE),
        scheduler.create(volumes=READ),
        scheduler.call("DeleteVolume", name="work"),
    ):
        with refused(Reason.WRONG_STATE, writer.id):
            await call
    await scheduler.do("Delete", writer)
    assert [await contents(scheduler, worker) for _ in range(2)] == ["written"] * 2
    with refused(Reason.WRONG_STATE, "read-only"):
        await scheduler.create(volumes=WRITE)
    (volume,) = (await scheduler.call("ListVolumes")).volumes
    assert (volume.size_mib, sorted(volume.reader_ids)) == (1024, sorted(worker.machines))
    for reader_id in volume.reader_ids:
        await scheduler.call("DeleteSandbox", sandbox_id=reader_id)
    await eventually(lambda: list(worker.objects.values()) == ["written"])
    await scheduler.call("DeleteVolume", name="work")
    await cluster.is_empty()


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


async def test_a_writable_volume_is_never_copied_or_rewound(scheduler, writer):
    for method in ("CreateSnapshot", "ForkSandbox", "RollbackSandbox"):
        with refused(Reason.WRONG_STATE, "'work' attached for writing"):
            await scheduler.call(method, sandbox_id=writer.id)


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


async def test_copies_of_a_reader_are_readers_while_the_volume_is_unchanged(scheduler, writer):
    await scheduler.do("Delete", writer)
    reader = await scheduler.create(volumes=READ)
    await scheduler.snapshot(reader, name="reading")
    await scheduler.do("Rollback", reader)
    readers = [reader, *await scheduler.fork(reader), await scheduler.create(template="reading")]
    (volume,) = (await scheduler.call("ListVolumes")).volumes
    assert set(volume.reader_ids) == {box.id for box in readers}
    with refused(Reason.WRONG_STATE, "does not have it"):
        await scheduler.do("Rollback", await scheduler.create(), snapshot="reading")
    for box in readers:
        await scheduler.do("Delete", box)
    await scheduler.do("Delete", await scheduler.create(volumes=WRITE))
    with refused(Reason.WRONG_STATE, "since been changed"):
        await scheduler.create(template="reading")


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
