import asyncio
import random
import shutil
from datetime import UTC, datetime, timedelta

import pytest

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import open_database
from caisson_proto.api.v1 import sandbox_pb2
from caisson_proto.vmm.v1.machine_pb2 import SnapshotMachineResponse
from caisson_scheduler.db import MIGRATIONS, SCHEMA
from tests.scheduler.cluster import eventually, refused
from tests.scheduler.stand_ins import LOST

# What a sandbox of the default shape holds: sandboxes, CPUs, memory and storage.
ONE = (1, 1, 512, 4608)
NOTHING = (0, 0, 0, 0)


async def limit(scheduler, scope, **quota):
    return (await scheduler.call("SetQuota", scope=scope, quota=quota)).quota


async def usage(scheduler, scope, **period):
    return (await scheduler.call("GetUsage", scope=scope, **period)).usage


async def held(scheduler, scope):
    found = (await usage(scheduler, scope)).held
    return found.sandboxes, found.cpus, found.memory_mib, found.storage_mib


def over(saying):
    return refused(Reason.QUOTA_EXCEEDED, saying)


@pytest.mark.parametrize(
    ("quota", "saying"),
    [
        ({"sandboxes": 2}, "2 sandboxes"),
        ({"cpus": 2}, "2 CPUs"),
        ({"memory_mib": 1535}, "1535 MiB of memory"),
        ({"storage_mib": 9216}, "9216 MiB of storage"),
    ],
)
async def test_a_parents_quota_binds_the_sum_of_its_children(scheduler, worker, quota, saying):
    await limit(scheduler, "acme", **quota)
    await limit(scheduler, "acme/a", sandboxes=100)
    first = await scheduler.create(caller="acme/a")
    await scheduler.create(caller="acme/b/c")
    with over(f"scope acme past its quota of {saying}"):
        await scheduler.create(caller="acme/a")
    assert worker.calls.count("StartMachine") == 2
    await scheduler.create(caller="acme-labs")
    await scheduler.do("Delete", first)
    await scheduler.create(caller="acme/a")
    assert await held(scheduler, "acme/b") == ONE


@pytest.mark.parametrize("pool_size", [0, 12])
async def test_a_quota_is_exact_across_replicas(cluster, worker, pool_size):
    replicas = [await cluster.scheduler(pool_size=pool_size) for _ in range(2)]
    await replicas[0].do("Delete", await replicas[0].create())

    async def pool_is_full():
        ready = await cluster.sql("SELECT FROM warm_machines WHERE filler IS NULL")
        return len(ready) >= min(pool_size, 4)

    await eventually(pool_is_full)
    await limit(replicas[0], "acme", sandboxes=3)
    calls = (replicas[n % 2].create(caller=f"acme/{n % 5}") for n in range(30))
    results = await asyncio.gather(*calls, return_exceptions=True)
    made = [each for each in results if not isinstance(each, Exception)]
    assert {each.reason for each in results if each not in made} == {Reason.QUOTA_EXCEEDED}
    assert len(made) == len(await replicas[1].listed()) == 3
    assert any(each.from_pool for each in made) == bool(pool_size)
    assert sum(bool(machine.binding) for machine in worker.machines.values()) == 3


async def test_a_repeated_create_is_not_refused_for_its_own_sandbox(scheduler):
    await limit(scheduler, "acme", sandboxes=1)
    box = await scheduler.create(caller="acme", idempotency_key="first")
    assert (await scheduler.create(caller="acme", idempotency_key="first")).id == box.id
    with over("sandboxes"):
        await scheduler.create(caller="acme", idempotency_key="second")
    await scheduler.do("Delete", box)
    assert (await scheduler.create(caller="acme", idempotency_key="second")).id != box.id


async def test_every_way_to_grow_is_refused_before_any_work_and_no_way_to_shrink(
    cluster, scheduler, worker
):
    running, asleep, lost = [await scheduler.create(caller="acme") for _ in range(3)]
    await scheduler.call("CreateVolume", caller="acme", name="old")
    snapshot = await scheduler.snapshot(lost)
    build = (await scheduler.call("CreateBuild", caller="acme", template="app")).build
    await scheduler.do("Suspend", asleep)
    worker.machines[lost.id].state = LOST
    await scheduler.reaches(lost, "lost")
    assert await held(scheduler, "acme") == (3, 1, 512, 3 * 4608 + 1024 + 1)

    await limit(scheduler, "acme", sandboxes=0, cpus=0, memory_mib=0, storage_mib=0)
    worker.calls.clear()
    for call in (
        scheduler.create(caller="acme", template=snapshot.id),
        scheduler.create(caller="acme", template="data"),
        scheduler.create(scope="acme/below"),
        scheduler.fork(running),
        scheduler.snapshot(running),
        scheduler.do("Resume", asleep),
        scheduler.call("LocateSandbox", sandbox_id=asleep.id),
        scheduler.do("Rollback", lost),
        scheduler.call("CreateVolume", caller="acme", name="new"),
        scheduler.call("StartBuild", build_id=build.id, recipe={"template": "base"}),
    ):
        with over("acme"):
            await call
    assert set(worker.calls) <= {"ListMachines", "DeleteObjects"}
    assert [await scheduler.state(box) for box in (asleep, lost)] == ["suspended", "lost"]

    await scheduler.do("Rollback", running, snapshot=snapshot.id)
    for verb in ("Pause", "Resume", "Suspend"):
        await scheduler.do(verb, running)
    for box in (running, asleep, lost):
        await scheduler.do("Delete", box)
    await scheduler.call("DeleteSnapshot", snapshot=snapshot.id)
    await scheduler.call("DeleteVolume", caller="acme", name="old")
    assert await held(scheduler, "/") == NOTHING
    await cluster.is_empty()


async def test_a_fork_fits_whole_or_not_at_all(scheduler):
    await limit(scheduler, "acme", sandboxes=3)
    box = await scheduler.create(caller="acme")
    with over("sandboxes"):
        await scheduler.fork(box, count=3)
    assert await held(scheduler, "acme") == ONE
    assert len(await scheduler.fork(box, count=2)) == 2


async def test_what_turns_out_not_to_fit_is_thrown_away(scheduler, worker, monkeypatch):
    store = worker._SnapshotMachine
    large = SnapshotMachineResponse(stored_bytes=(10 << 20) + 1)
    monkeypatch.setattr(worker, "_SnapshotMachine", lambda request: store(request) and large, False)
    box = await scheduler.create(caller="acme")
    await limit(scheduler, "acme", storage_mib=4608 + 10)
    with over("storage"):
        await scheduler.snapshot(box)

    await limit(scheduler, "acme", storage_mib=4608 + 1024)
    gate = worker.gate("FormatVolume")
    volume = asyncio.create_task(scheduler.call("CreateVolume", caller="acme", name="late"))
    await gate.reached.wait()
    snapshot = await scheduler.snapshot(box)
    gate.open()
    with over("storage"):
        await volume
    assert await held(scheduler, "acme") == (1, 1, 512, 4608 + 11)
    await scheduler.call("DeleteSnapshot", snapshot=snapshot.id)
    await eventually(lambda: not worker.objects)


async def test_a_build_holds_its_disk_until_it_fails_or_its_template_goes(cluster, scheduler):
    for end in ("CancelBuild", "DeleteTemplate"):
        build = (await scheduler.call("CreateBuild", caller="acme", template="app")).build
        await cluster.sql("INSERT INTO objects (id) VALUES ($1)", end)
        await cluster.sql("UPDATE builds SET object_id = $2 WHERE id = $1", build.id, end)
        assert await held(scheduler, "acme") == (0, 0, 0, 4096)
        what = {"build_id": build.id} if end == "CancelBuild" else {"name": "app"}
        await scheduler.call(end, caller="acme", **what)
        assert await held(scheduler, "acme") == NOTHING


async def test_a_sandbox_that_caisson_suspended_keeps_its_place_and_is_not_metered(scheduler):
    box = await scheduler.create(caller="acme")
    await limit(scheduler, "acme", cpus=0)
    await scheduler.call("Quiesce")
    before, after = await usage(scheduler, "acme"), await usage(scheduler, "acme")
    assert await held(scheduler, "acme") == ONE
    assert after.consumed.cpu_seconds == before.consumed.cpu_seconds
    assert after.consumed.sandbox_seconds > before.consumed.sandbox_seconds
    await scheduler.restart()
    await scheduler.reaches(box, "running")


async def test_only_a_scope_above_sets_a_quota_and_never_without_a_record(scheduler, vault):
    await limit(scheduler, "acme", sandboxes=1, cpus=8)
    for scope in ("acme", "ACME/", "/", "acme-labs"):
        with refused(Reason.PERMISSION_DENIED):
            await scheduler.call("SetQuota", caller="acme", scope=scope, clear=True)
    await scheduler.call("SetQuota", caller="acme", scope="acme/team", quota={"sandboxes": 9})
    vault.fail("RecordQuota", Reason.UNAVAILABLE)
    with refused(Reason.UNAVAILABLE):
        await limit(scheduler, "acme", sandboxes=5)
    merged = await limit(scheduler, "acme", cpus=0)
    assert [value for _, value in merged.ListFields()] == [1, 0]
    cleared = await scheduler.call("SetQuota", scope="acme", quota={"cpus": 2}, clear=True)
    assert [value for _, value in cleared.quota.ListFields()] == [2]


async def test_usage_is_listed_by_scope_and_paged(scheduler):
    for scope in ("a/x", "a-b", "a/y/z", "a0", "b"):
        await scheduler.create(caller=scope)
    first = await scheduler.call("ListUsage", caller="a", page_size=3)
    second = await scheduler.call("ListUsage", caller="a", page_token=first.next_page_token)
    listed = [(each.scope, each.held.sandboxes) for each in (*first.usages, *second.usages)]
    assert listed == [("a", 2), ("a/x", 1), ("a/y", 1), ("a/y/z", 1)]
    assert not second.next_page_token
    assert len((await scheduler.call("ListUsage")).usages) == 8
    with refused(Reason.INVALID_ARGUMENT, "page_token"):
        await scheduler.call("ListUsage", page_token="\0")


async def test_usage_is_exact_by_the_hour_and_outlives_its_sandboxes(cluster, scheduler, worker):
    box = await scheduler.create(caller="acme/a", shape={"cpus": 2})
    worker.fail("StartMachine", Reason.INTERNAL)
    with refused(Reason.INTERNAL):
        await scheduler.create(caller="acme/a")
    # As if all that had happened at half past, three hours before this one began.
    hour = datetime.now(UTC).replace(minute=0, second=0, microsecond=0)
    began = hour - timedelta(hours=2.5)
    await cluster.sql("SELECT post_charges()")
    await cluster.sql("DELETE FROM readings")
    await cluster.sql("UPDATE accounts SET time = $1, cpu_seconds = 0", began)
    await scheduler.do("Suspend", box)
    await scheduler.do("Delete", box)
    await cluster.sql("DELETE FROM sandboxes")

    hours = [
        (await usage(scheduler, "acme", since=since, until=since + timedelta(hours=1))).consumed
        for since in (hour - timedelta(hours=back, minutes=-20) for back in (4, 3, 2, 1))
    ]
    assert [each.cpu_seconds for each in hours] == [0, 3600, 7200, 7200]
    assert [each.sandboxes_created for each in hours] == [0, 1, 0, 0]
    assert hours[-1].memory_mib_seconds == 512 * 3600
    assert hours[-1].storage_mib_seconds == 4608 * 3600
    whole, rest = await usage(scheduler, "acme"), await usage(scheduler, "acme", since=hour)
    assert whole.consumed.cpu_seconds == pytest.approx(18000 + rest.consumed.cpu_seconds)
    assert 0 < rest.consumed.cpu_seconds < 2 * (datetime.now(UTC) - hour).total_seconds()
    assert (await usage(scheduler, "acme")).consumed == whole.consumed


async def recounted(scheduler, scope):
    """From the records themselves."""
    boxes = (await scheduler.call("ListSandboxes", caller=scope, page_size=1000)).sandboxes
    volumes = (await scheduler.call("ListVolumes", caller=scope)).volumes
    snapshots = (await scheduler.call("ListSnapshots", caller=scope)).snapshots
    awake = sum(box.state != sandbox_pb2.SANDBOX_STATE_SUSPENDED for box in boxes)
    return len(boxes), awake, 512 * awake, 4608 * len(boxes) + 1024 * len(volumes) + len(snapshots)


async def test_usage_matches_the_records_after_concurrent_churn(cluster, worker):
    replicas = [await cluster.scheduler() for _ in range(2)]
    await limit(replicas[0], "a", sandboxes=5, cpus=3)
    scopes, boxes, reasons = ["a/x", "a/y", "b"], [], set()

    async def act(chance, name):
        scheduler, scope = chance.choice(replicas), chance.choice(scopes)
        verb = chance.choice(
            ["Create", "Fork", "Suspend", "Resume", "Delete", "Snapshot", "Volume"]
        )
        if chance.random() < 0.05:
            worker.fail("StartMachine", Reason.INTERNAL)
        if verb == "Create" or not boxes:
            boxes.append(await scheduler.create(caller=scope))
        elif verb == "Volume":
            await scheduler.call("CreateVolume", caller=scope, name=name)
        elif verb == "Fork":
            boxes.extend(await scheduler.fork(chance.choice(boxes), count=2))
        elif verb == "Snapshot":
            await scheduler.snapshot(chance.choice(boxes))
        else:
            await scheduler.do(verb, chance.choice(boxes))

    async def lane(seed):
        chance = random.Random(seed)
        for step in range(20):
            try:
                await act(chance, f"v{seed}-{step}")
            except CaissonError as error:
                assert error.reason != Reason.INTERNAL or "was refused" in error.message
                reasons.add(error.reason)
            sandboxes, cpus, *_ = await held(replicas[0], "a")
            assert sandboxes <= 5 and cpus <= 3

    await asyncio.gather(*map(lane, range(6)))
    assert Reason.QUOTA_EXCEEDED in reasons
    for scope in ("", "a", *scopes):
        assert await held(replicas[1], scope) == await recounted(replicas[1], scope)


async def test_an_upgrade_counts_what_exists(cluster, tmp_path):
    (accounts,) = MIGRATIONS.glob("*_accounts.sql")
    for script in MIGRATIONS.glob("*.sql"):
        if script.name < accounts.name:
            shutil.copy(script, tmp_path)
    async with open_database(cluster.url, SCHEMA, tmp_path) as old, old.connection() as connection:
        await connection.execute(
            """INSERT INTO objects (id, stored_bytes) VALUES ('i', 3000000), ('r', 0), ('b', 0);
            INSERT INTO sandboxes (id, scope, state, wake_after_start, image_id, template, cpus,
                memory_mib, disk_mib, labels, env, secrets, parent_id, from_pool, policy, rights,
                in_vault, timers, mounts, last_worker_id, driver, emulated)
            SELECT *, 'base', 1, 512, 4096, '{}', '{}', '{}', '', false, '', '', false, '{}', '[]',
                '', '', false
            FROM (VALUES ('1', 'a/x', 'suspended', true, 'i'),
                ('2', 'a/y', 'suspended', false, 'i'),
                ('3', 'a', 'deleted', false, NULL)) AS _;
            INSERT INTO snapshots (id, name, scope, sandbox_id, template, cpus, memory_mib,
                disk_mib, env, placeholders, mounts, image_id)
            VALUES ('s', '', 'a', '1', 'base', 1, 512, 4096, '{}', '{}', '[]', 'i');
            INSERT INTO volumes (id, name, scope, size_mib, revision_id)
            VALUES ('v', 'v', 'a', 100, 'r');
            INSERT INTO templates (id, name, scope) VALUES ('t', 't', 'a');
            INSERT INTO builds (id, template_id, tags, cpus, memory_mib, disk_mib, object_id)
            VALUES ('b', 't', '{}', 1, 512, 2000, 'b')"""
        )
    async with open_database(cluster.url, SCHEMA, MIGRATIONS):
        query = "SELECT sandboxes, cpus, memory_mib, storage_mib FROM accounts WHERE scope = 'a'"
        assert tuple((await cluster.sql(query))[0]) == (2, 1, 512, 2 * 4608 + 3 + 100 + 2000)
