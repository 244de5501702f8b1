import asyncio

import pytest

from caisson_lib.base.errors import Reason
from caisson_proto.scheduler.v1.claim_pb2 import RESPONSE_STATE_CLAIMED as CLAIMED
from caisson_proto.scheduler.v1.claim_pb2 import RESPONSE_STATE_MISSING as MISSING
from caisson_proto.scheduler.v1.claim_pb2 import RESPONSE_STATE_PENDING as PENDING
from caisson_proto.scheduler.v1.claim_pb2 import RESPONSE_STATE_STORED as STORED
from tests.scheduler.cluster import eventually, refused

KEY, OTHER = b"k" * 32, b"o" * 32
MIB = 1 << 20


def sandbox(scheduler, scope="acme", **policy):
    return scheduler.create(caller=scope, policy=policy)


def find(scheduler, box, *keys, worker="one"):
    fields = {"worker_id": worker, "sandbox_id": box.id, "keys": keys or [KEY], "claim": True}
    return scheduler.call("FindResponse", **fields)


def update(scheduler, box, object_id, state, size=0):
    fields = {"object_id": object_id, "state": state, "size_bytes": size}
    return scheduler.call("UpdateClaim", worker_id="one", sandbox_id=box.id, **fields)


async def store(scheduler, worker, box, key=KEY, size=10):
    found = await find(scheduler, box, key)
    assert found.state == CLAIMED
    await update(scheduler, box, found.object_id, CLAIMED, size)
    worker.objects[found.object_id] = "a response"
    await update(scheduler, box, found.object_id, STORED)
    return found.object_id


async def listed(scheduler, caller=""):
    found = (await scheduler.call("ListRecordings", caller=caller)).recordings
    return [(each.scope, each.name, each.responses) for each in found]


async def storage(scheduler, scope="acme"):
    return (await scheduler.call("GetUsage", scope=scope)).usage.held.storage_mib


async def test_one_of_many_gets_the_claim_and_all_then_find_its_object(cluster, scheduler):
    replica = await cluster.scheduler()
    boxes = [await sandbox(scheduler, record="deps", replay="deps") for _ in range(4)]
    askers = [(each, box) for box in boxes for each in (scheduler, replica)]
    answers = await asyncio.gather(*(find(*asker) for asker in askers))
    assert sorted(each.state for each in answers) == [CLAIMED] + [PENDING] * 7
    ((box, claim),) = [
        (b, a) for (_, b), a in zip(askers, answers, strict=True) if a.state == CLAIMED
    ]
    with refused(Reason.NOT_FOUND):
        await update(scheduler, next(b for b in boxes if b != box), claim.object_id, STORED)
    assert await listed(scheduler) == [("acme", "deps", 0)]
    await update(replica, box, claim.object_id, STORED)
    await update(replica, box, claim.object_id, MISSING)
    for asker in askers:
        found = await find(*asker)
        assert (found.state, found.object_id) == (STORED, claim.object_id)
    assert await listed(scheduler) == [("acme", "deps", 1)]


async def test_a_sandbox_reaches_only_what_its_scope_and_policy_name(scheduler, worker):
    first = await store(scheduler, worker, recorder := await sandbox(scheduler, record="Deps"))
    reader = await sandbox(scheduler, replay="deps")
    assert (await find(scheduler, reader)).object_id == first
    assert (await find(scheduler, reader, OTHER)).state == MISSING
    assert (await find(scheduler, await sandbox(scheduler))).state == MISSING
    for scope in ("rival", "acme/team", ""):
        with refused(Reason.NOT_FOUND, "no recording 'deps'"):
            await sandbox(scheduler, scope, replay="deps")
        box = await sandbox(scheduler, scope, record="deps", replay="deps")
        assert (await find(scheduler, box)).state == CLAIMED
    with refused(Reason.NOT_FOUND, "no recording 'typo'"):
        await scheduler.do("Update", reader, policy={"replay": "typo"})
    with refused(Reason.PERMISSION_DENIED):
        await find(scheduler, recorder, worker="two")
    assert await listed(scheduler, "rival") == [("rival", "deps", 0)]

    layered = await sandbox(scheduler, record="more", replay="deps")
    second = await store(scheduler, worker, layered, OTHER)
    assert (await find(scheduler, layered, KEY, OTHER)).object_id == first
    assert (await find(scheduler, layered, OTHER)).object_id == second
    assert (await find(scheduler, reader, OTHER)).state == MISSING


async def test_a_claim_that_lapses_or_is_given_up_frees_its_key_object_and_quota(
    cluster, scheduler, worker
):
    box = await sandbox(scheduler, record="deps")
    before = await storage(scheduler)
    for lapses in (True, False):
        claim = await find(scheduler, box)
        assert claim.state == CLAIMED
        await update(scheduler, box, claim.object_id, CLAIMED, 5 * MIB)
        worker.objects[claim.object_id] = "written late"
        assert await storage(scheduler) == before + 6
        if lapses:
            await cluster.sql("UPDATE responses SET claimed_until = now()")
        else:
            await update(scheduler, box, claim.object_id, MISSING)
        with refused(Reason.NOT_FOUND):
            await update(scheduler, box, claim.object_id, STORED)
        await eventually(lambda: not worker.objects)
        assert await storage(scheduler) == before


async def test_it_counts_against_the_quota_until_it_is_deleted(scheduler, worker):
    box = await sandbox(scheduler, "acme/team", record="deps")
    before = await storage(scheduler)
    await scheduler.call("SetQuota", scope="acme", quota={"storage_mib": before + 4})
    await store(scheduler, worker, box, size=3 * MIB)
    with refused(Reason.QUOTA_EXCEEDED, "or recording"):
        await store(scheduler, worker, box, OTHER, size=MIB)
    assert await storage(scheduler) == before + 4
    with refused(Reason.NOT_FOUND):
        await scheduler.call("DeleteRecording", caller="rival", name="deps")
    await scheduler.call("DeleteRecording", caller="acme", name=" DEPS")
    assert (await storage(scheduler), await listed(scheduler)) == (before, [])
    await eventually(lambda: not worker.objects)
    await store(scheduler, worker, box)


async def test_its_objects_take_the_tenants_key_and_go_with_the_tenant(cluster, scheduler, worker):
    box = await sandbox(scheduler, "acme/team", record="deps")
    object_id = await store(scheduler, worker, box)
    key = await scheduler.call("GetStoreKey", worker_id="one", object_id=object_id)
    assert key == await scheduler.call("GetStoreKey", worker_id="one", build_scope="acme")
    assert not (await scheduler.call("MayBePlain", object_id=object_id)).plain
    await scheduler.do("Delete", box)
    await cluster.sql("INSERT INTO released_objects VALUES ($1)", object_id)

    async def examined():
        return not await cluster.sql("SELECT FROM released_objects")

    await eventually(examined)
    assert await cluster.sql("SELECT FROM objects WHERE id = $1", object_id)
    await scheduler.call("EraseTenant", scope="acme", confirm="acme")
    await cluster.is_empty()
    assert (await storage(scheduler), await listed(scheduler)) == (0, [])


@pytest.mark.parametrize("option", ["record", "replay"])
async def test_a_worker_that_would_ignore_them_gets_no_such_sandbox(cluster, worker, option):
    newer = await cluster.add_worker("two")
    newer.capacity.sandboxes = 0
    worker.encrypts = False
    scheduler = await cluster.scheduler(pool_size=1, pool_max_size=1)
    await cluster.sql("INSERT INTO recordings (id, name, scope) VALUES ('r', 'deps', 'acme')")
    policy = {option: "deps"}
    plain = await sandbox(scheduler)
    assert plain.worker_id == "one"
    await eventually(lambda: cluster.sql("SELECT FROM warm_machines WHERE filler IS NULL"))
    with refused(Reason.NO_CAPACITY):
        await sandbox(scheduler, **policy)
    with refused(Reason.WRONG_STATE, "earlier release"):
        await scheduler.do("Update", plain, policy=policy)
    await scheduler.do("Suspend", plain)
    await scheduler.do("Update", plain, policy=policy)
    with refused(Reason.NO_CAPACITY):
        await scheduler.do("Resume", plain)

    newer.capacity.sandboxes = 8
    await scheduler.heartbeat()
    await scheduler.do("Resume", plain)
    placed = await cluster.sql("SELECT worker_id FROM sandboxes")
    assert [row[0] for row in placed] == [(await sandbox(scheduler, **policy)).worker_id] == ["two"]
