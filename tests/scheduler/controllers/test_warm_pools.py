"""Which pools are kept, and which bases are prepared for them."""

import asyncio

from caisson_lib.base.errors import Reason
from caisson_proto.api.v1.sandbox_pb2 import Shape
from tests.scheduler.cluster import eventually


async def use(scheduler, disk_mib, caller=""):
    box = await scheduler.create(caller=caller, shape={"disk_mib": disk_mib})
    await scheduler.do("Delete", box)
    await scheduler.heartbeat()
    return box.from_pool


async def pools_become(scheduler, disks):
    async def are():
        pools = (await scheduler.call("ListWorkers")).workers[0].pools
        return {pool.shape.disk_mib for pool in pools if pool.warm} == disks

    await eventually(are)


async def test_more_templates_than_pools_do_not_take_turns(cluster):
    scheduler = await cluster.scheduler(pool_size=1, max_pools=4)
    kept = {100, 200, 300, 400}
    for disk in kept:
        await use(scheduler, disk)
    for _ in range(2):
        await pools_become(scheduler, kept)
        assert not await use(scheduler, 500)
        await asyncio.sleep(0.4)
        assert all([await use(scheduler, disk) for disk in kept])
    for disk in [100, 200, 300] + [500] * 6:
        await use(scheduler, disk)
    await pools_become(scheduler, {100, 200, 300, 500})


async def test_a_tenant_and_its_scopes_cannot_evict_anothers_pool(cluster, worker):
    scheduler = await cluster.scheduler(pool_size=1, max_pools=2)
    await use(scheduler, 100, "quiet")
    await pools_become(scheduler, {100})
    for number in [0] * 6 + [*range(4)] * 2:
        await use(scheduler, 200 + number, f"busy/{number}")
    await pools_become(scheduler, {100, 200})
    warm = {(s.shape.disk_mib, s.tenant) for s in worker.starts if not s.HasField("binding")}
    assert warm >= {(100, "quiet"), (200, "busy")}
    assert {request.tenant for request in worker.preparations} == {"quiet", "busy"}


async def test_a_pool_whose_vms_do_not_start_holds_up_no_other(cluster, worker):
    scheduler = await cluster.scheduler(pool_size=2)
    await scheduler.create(template="data")
    worker.refusals["data"] = Reason.GUEST_FAULT
    await scheduler.create()
    await scheduler.heartbeat()
    await eventually(lambda: len(worker.machines) == 4)
    assert [start.template for start in worker.starts[3:]].count("data") == 1


async def test_a_worker_with_full_bases_seldom_gives_one_up_for_a_pool(cluster, worker):
    full, roomy = await cluster.add_worker("other"), await cluster.add_worker("roomy")
    full.prepared["data"] = [Shape(cpus=1, memory_mib=512, disk_mib=n) for n in range(64, 95)]
    worker.prepared["base"] += [Shape(cpus=1, memory_mib=512, disk_mib=n) for n in (100, 200, 300)]
    scheduler = await cluster.scheduler(pool_size=1)
    for disk in (100, 200, 300):
        await use(scheduler, disk, "acme")

    async def all_prepared():
        await scheduler.heartbeat()
        return {request.shape.disk_mib for request in roomy.preparations} == {100, 200, 300}

    await eventually(all_prepared)
    assert [request.tenant for request in full.preparations] == ["acme"]
