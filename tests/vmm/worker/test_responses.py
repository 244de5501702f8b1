"""Two workers' recorded responses in one real bucket, with a real scheduler."""

import asyncio
import random
import shutil
import subprocess
from contextlib import AsyncExitStack
from functools import partial

import pytest

from caisson_host.installation.postgres import programs
from caisson_lib.base.errors import Reason
from caisson_proto.vmm.v1.response_pb2 import OpenResponseResponse as Opened
from caisson_vmm.model.pages import SEGMENT
from caisson_vmm.store.disk_set import DiskSet
from caisson_vmm.store.local import LocalObjects
from caisson_vmm.store.shared import SharedObjects
from caisson_vmm.store.verify import Verifier
from caisson_vmm.worker import responses as module
from tests.scheduler.cluster import Cluster, eventually, refused
from tests.support.postgres import postgres  # noqa: F401
from tests.support.recordings import responses_on
from tests.support.seaweedfs import seaweedfs  # noqa: F401

KEYS = [b"k" * 32]
BODY = random.Random(0).randbytes(SEGMENT + 5000) + bytes(2 * SEGMENT) + b"end"


class Side:
    """A worker, with one sandbox that records and replays."""

    def __init__(self, scheduler, box, responses, objects, folder):
        self.scheduler, self.box, self.responses, self.objects = scheduler, box, responses, objects
        self.scratch = folder / "scratch"

    def open(self, keys=KEYS):
        return self.responses.open(self.box.id, keys)

    def write(self, opened, data, last=False):
        return self.responses.write(self.box.id, opened.object_id, b"head", data, last=last)

    async def read(self, opened, keys=KEYS):
        body = bytearray()
        while True:
            piece = await self.responses.read(
                self.box.id, keys, opened.object_id, len(body), 700_001
            )
            body += piece.data
            if piece.ended:
                return bytes(body)


@pytest.fixture
async def sides(postgres, seaweedfs, tmp_path):  # noqa: F811
    table = seaweedfs.settings()

    def store(keys, cache):
        return SharedObjects(seaweedfs.bucket(table), keys, cache, 3600)

    async with Cluster(postgres.url) as cluster, AsyncExitStack() as stack:
        await cluster.sql("DROP SCHEMA IF EXISTS scheduler CASCADE")
        await cluster.add_worker("two")
        for worker in cluster.workers:
            worker.capacity.sandboxes = 1
        scheduler, made = await cluster.scheduler(), []
        for _ in cluster.workers:
            box = await scheduler.create(caller="acme", policy={"record": "a", "replay": "a"})
            folder = tmp_path / box.worker_id
            parts = await responses_on(stack, scheduler, box.worker_id, store, folder)
            made.append(Side(scheduler, box, *parts, folder))
        yield made


async def test_one_worker_fetches_and_the_other_waits_and_reads_it_from_the_bucket(sides):
    one, two = sides
    claim = await one.open()
    assert (claim.state, (await two.open()).state) == (Opened.STATE_CLAIMED, Opened.STATE_BUSY)
    following = asyncio.create_task(one.read(claim))
    for start in range(0, len(BODY), 900_000):
        await one.write(claim, BODY[start : start + 900_000])
        assert sum(path.stat().st_size for path in one.scratch.iterdir()) < SEGMENT
    await one.scheduler.call("RotateDataKey", scope="acme")
    await one.write(claim, b"", last=True)
    found = await two.open()
    assert (found.state, found.head, found.size) == (Opened.STATE_STORED, b"head", len(BODY))
    assert await following == await two.read(found) == BODY
    assert not [*one.scratch.iterdir()] and not one.objects.cache.complete_objects()

    await asyncio.to_thread(two.objects.collect_garbage, (), True)
    with DiskSet(two.scratch) as whole:
        verifier = Verifier(two.objects, whole)
        assert await asyncio.to_thread(verifier.problem, found.object_id) == ""
    assert verifier.read_bytes > SEGMENT


async def test_an_objects_id_gives_no_right_to_it(sides):
    one, two = sides
    claim = await one.open()
    for sandbox_id in (two.box.id, "absent"):
        with refused(Reason.NOT_FOUND):
            await one.responses.write(sandbox_id, claim.object_id, b"", b"forged", last=True)
    await one.write(claim, b"body", last=True)
    with refused(Reason.NOT_FOUND):
        await two.read(claim, [b"o" * 32])
    with refused(Reason.PERMISSION_DENIED):
        await two.responses.open(one.box.id, KEYS)
    assert await two.read(claim) == b"body"


async def test_a_claim_whose_proxy_has_died_passes_on(sides, monkeypatch):
    one, two = sides
    claim = await one.open()
    await one.write(claim, b"half")
    monkeypatch.setattr(module, "IDLE_SECONDS", 0)
    await one.responses.tend()
    monkeypatch.undo()

    async def claimed():
        return (await two.open()).state == Opened.STATE_CLAIMED

    await eventually(claimed)
    with refused(Reason.NOT_FOUND, "broken off"):
        await one.write(claim, b"", last=True)
    assert not [*one.scratch.iterdir()]


async def test_a_recording_deleted_during_a_commit_leaves_no_manifest(sides, monkeypatch):
    one, _ = sides
    claim, loop, put = await one.open(), asyncio.get_running_loop(), one.objects.put_manifest

    def put_late(*arguments, **options):
        deleting = one.scheduler.call("DeleteRecording", name="a")
        asyncio.run_coroutine_threadsafe(deleting, loop).result()
        return put(*arguments, **options)

    monkeypatch.setattr(one.objects, "put_manifest", put_late)
    with refused(Reason.NOT_FOUND, "deleted"):
        await one.write(claim, b"body", last=True)
    assert not one.objects.exists(claim.object_id)


async def test_a_sandbox_past_its_cap_of_downloads_waits(sides, monkeypatch):
    one, _ = sides
    monkeypatch.setattr(module, "MAX_FETCHES_PER_SANDBOX", 1)
    claim, other = await one.open(), [b"o" * 32]
    assert (await one.open(other)).state == Opened.STATE_BUSY
    await one.responses.abandon(one.box.id, claim.object_id)
    assert (await one.open(other)).state == Opened.STATE_CLAIMED


async def test_a_recording_is_restored_from_a_dump_and_a_copy_of_the_store(postgres, tmp_path):  # noqa: F811
    def run(program, *arguments):
        command = [programs(postgres.home) / program, f"--dbname={cluster.url}", *arguments]
        subprocess.run(command, check=True)

    async def side_in(folder):
        store = partial(LocalObjects, folder / "store")
        parts = await responses_on(stack, scheduler, "one", store, folder)
        return Side(scheduler, box, *parts, folder)

    async with Cluster(postgres.new_database()) as cluster, AsyncExitStack() as stack:
        scheduler = await cluster.scheduler()
        box = await scheduler.create(caller="acme", policy={"record": "a", "replay": "a"})
        old = await side_in(tmp_path / "old")
        await old.write(await old.open(), BODY, last=True)
        before = await scheduler.call("ListRecordings")
        run("pg_dump", "--format=custom", f"--file={tmp_path}/dump")
        shutil.copytree(tmp_path / "old/store", tmp_path / "new/store")
        await scheduler.call("DeleteRecording", name="a", caller="acme")
        await scheduler.stop()

        await cluster.sql("DROP SCHEMA scheduler CASCADE")
        run("pg_restore", "--single-transaction", "--no-owner", "--no-acl", tmp_path / "dump")
        scheduler = await cluster.scheduler()
        assert await scheduler.call("ListRecordings") == before
        new = await side_in(tmp_path / "new")
        assert await new.read(await new.open()) == BODY
