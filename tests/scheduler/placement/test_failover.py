"""Workers that answer, but cannot start VMs."""

import asyncio
from collections import Counter

import grpc
import pytest

from caisson_lib.base.errors import Reason, from_rpc_error
from caisson_lib.rpc import channels
from caisson_scheduler.placement import worker_cache
from tests.scheduler.cluster import eventually, refused
from tests.scheduler.stand_ins import DEFAULT_SHAPE

PROBLEM = "Its disk is full."


@pytest.fixture
async def two(cluster):
    return await cluster.add_worker("two")


async def report(scheduler, worker, problem):
    worker.problem = problem
    await scheduler.heartbeat()


@pytest.mark.parametrize(("problem", "tries"), [(PROBLEM, 0), ("", 1)])
async def test_a_hundred_creates_pass_a_failing_worker_by(
    cluster, worker, problem, tries, monkeypatch
):
    # However slow the test's machine is.
    monkeypatch.setattr(worker_cache, "_AVOID_SECONDS", 3600)
    monkeypatch.setattr("caisson_scheduler.model.worker.RESPONSIVE_SECONDS", 3600)
    for name in ("two", "three", "four"):
        await cluster.add_worker(name)
    for each in cluster.workers:
        each.capacity.memory_mib = 32768
    worker.problem, worker.refusals = problem, {None: Reason.DISK_FULL}
    scheduler = await cluster.scheduler(reconcile_seconds=2)
    homes = Counter([(await scheduler.create()).worker_id for _ in range(100)])
    assert sorted(homes.values()) == [33, 33, 34] and "one" not in homes
    assert len(worker.starts) == tries


async def test_an_unhealthy_worker_gets_nothing_until_it_is_mended(cluster, worker, two):
    two.problem = PROBLEM
    scheduler = await cluster.scheduler(pool_size=1)
    box = await scheduler.create()
    await eventually(lambda: len(worker.machines) == 2)
    assert not two.starts

    worker.problem = PROBLEM
    await report(scheduler, two, "")
    worker.starts.clear()
    # Its warm VM, its copy of the state and its emptiness would each draw one of these.
    await scheduler.do("Suspend", box)
    placed = [await scheduler.do("Resume", box), *await scheduler.fork(box, count=3)]
    placed.append(await scheduler.create())
    assert {each.worker_id for each in placed} == {"two"} and not worker.starts
    listed = (await scheduler.call("ListWorkers")).workers
    assert [each.problem for each in listed] == [PROBLEM, ""]

    await scheduler.call("DrainWorker", id="two")
    await asyncio.sleep(0.5)
    assert "SnapshotMachine" not in two.calls[two.calls.index("SnapshotMachine") + 1 :]
    await report(scheduler, worker, "")
    await eventually(lambda: all(each.id in worker.machines for each in placed))


@pytest.mark.parametrize("reason", [Reason.INTERNAL, Reason.NOT_RESIDENT])
async def test_each_kind_of_start_is_tried_on_another_worker(cluster, worker, two, vault, reason):
    # So small that a fork would rather leave its parent's worker.
    two.capacity.cpus, two.capacity.memory_mib = 1, 4096
    scheduler = await cluster.scheduler()
    # Of three tenants, so that none has learned from another's failure.
    asleep, parent = [await scheduler.create(caller=each, secrets=["A"]) for each in "ab"]
    assert (asleep.worker_id, parent.worker_id) == ("one", "two")
    worker.machines[asleep.id].contents = "state"
    await scheduler.do("Suspend", asleep)
    worker.refusals[None] = reason
    worker.starts.clear()

    await scheduler.do("Resume", asleep, idempotency_key="resume")
    forks = await scheduler.fork(parent, count=2, idempotency_key="fork")
    fresh = await scheduler.create(caller="c/d", secrets=["A"], idempotency_key="create")
    assert {start.tenant for start in worker.starts} == {"a", "b", "c"}
    every = {box.id for box in (asleep, parent, *forks, fresh)}
    assert set(two.machines) == set(await scheduler.listed()) == set(vault.grants) == every
    assert {grant.worker_id for grant in vault.grants.values()} == {"two"}
    assert two.machines[asleep.id].contents == "state"
    assert await scheduler.fork(parent, count=2, idempotency_key="fork") == forks


async def test_a_template_is_prepared_on_another_worker(cluster, worker, two):
    worker.refusals["data"] = Reason.TEMPLATE_BUILD_FAILED
    scheduler = await cluster.scheduler()
    said = [line.progress async for line in scheduler.stream("PrepareTemplate", name="data")]
    assert said == ["booted"] and worker.preparations and two.prepared["data"] == [DEFAULT_SHAPE]


async def test_one_tenants_bad_template_steers_no_other_start(cluster, worker, two):
    scheduler = await cluster.scheduler()
    worker.refusals["data"] = two.refusals["data"] = Reason.SANDBOX_LOST
    for _ in range(5):
        with refused(Reason.SANDBOX_LOST, "cannot start it"):
            await scheduler.create(caller="bad", template="data")
    assert len(worker.starts) == len(two.starts) == 5
    del two.refusals["data"]
    homes = [(await scheduler.create(caller=each)).worker_id for each in ("bad", "good") * 2]
    assert sorted(homes) == ["one", "one", "two", "two"]


@pytest.mark.parametrize("problem", [PROBLEM, ""])
async def test_the_only_worker_gives_the_real_cause(scheduler, worker, problem):
    box = await scheduler.create()
    await scheduler.do("Suspend", box)
    worker.refusals[None] = Reason.DISK_FULL
    await report(scheduler, worker, problem)
    with refused(Reason.DISK_FULL, "cannot start it"):
        await scheduler.create()
    with refused(Reason.DISK_FULL, "cannot start it"):
        await scheduler.do("Resume", box)
    assert len(worker.starts) == 3
    worker.refusals.clear()
    await scheduler.do("Resume", box)


async def test_a_start_that_can_go_nowhere_else_waits_for_netgw(cluster, worker):
    scheduler = await cluster.scheduler()
    worker.fail("StartMachine", Reason.NOT_RESIDENT)
    box = await scheduler.create()
    await scheduler.snapshot(box)
    two = await cluster.add_worker("two")
    await scheduler.heartbeat()
    await scheduler.call("ListWorkers")
    worker.fail("StartMachine", Reason.NOT_RESIDENT)
    assert (await scheduler.do("Rollback", box)).worker_id == "one" and not two.starts


async def test_a_base_that_is_dropped_again_is_not_prepared_for_ever(scheduler, worker):
    for _ in range(3):
        worker.fail("StartMachine", Reason.TEMPLATE_NOT_READY)
    with refused(Reason.TEMPLATE_BUILD_FAILED, "no VM started"):
        await scheduler.create()
    assert len(worker.preparations) == 1


async def test_a_drain_moves_sandboxes_to_a_newer_platform_and_not_back(cluster, worker, two):
    worker.platform = "firecracker 1.12.1 on some CPU"
    two.platform = "firecracker 1.16.1 on some CPU, Linux 6.18"
    scheduler = await cluster.scheduler()
    box = await scheduler.create()
    await scheduler.call("DrainWorker", id=box.worker_id)
    await eventually(lambda: box.id in two.machines)
    await scheduler.call("UndrainWorker", id="one")
    assert {fork.worker_id for fork in await scheduler.fork(box, count=2)} == {"two"}


@pytest.fixture
def cut_off(cluster, monkeypatch):
    """Has a worker report an address where nothing listens. Gives its real one."""
    monkeypatch.setattr(channels, "RECONNECT_SECONDS", 0.5)

    async def cut(scheduler, worker):
        real, worker.address = worker.address, worker.address + ".wrong"
        await scheduler.heartbeat()
        return real

    return cut


async def test_a_worker_that_cannot_be_dialled_is_unhealthy(cluster, worker, two, cut_off):
    scheduler = await cluster.scheduler()
    real = await cut_off(scheduler, worker)

    async def problem_is(text):
        await scheduler.heartbeat()
        return (await scheduler.call("ListWorkers")).workers[0].problem == text

    await eventually(lambda: problem_is(f"The scheduler cannot reach it at {worker.address}."))
    assert {(await scheduler.create()).worker_id for _ in range(3)} == {"two"}
    assert not scheduler.runner.worker_cache.failed_lately(("", "base"))
    worker.address = real
    await eventually(lambda: problem_is(""))
    assert (await scheduler.create()).worker_id == "one"


async def test_a_start_goes_elsewhere_before_the_reconciler_has_noticed(
    cluster, worker, two, cut_off
):
    scheduler = await cluster.scheduler(reconcile_seconds=3600)
    box = await scheduler.create()
    await scheduler.do("Suspend", box)
    await cut_off(scheduler, worker)
    assert (await scheduler.do("Resume", box)).worker_id == "two"
    assert (await scheduler.create(caller="other")).worker_id == "two"
    assert "resume_failed" in await scheduler.kinds(box)


async def test_a_resume_that_a_worker_may_have_begun_stays_there(cluster, worker, two, cut_off):
    scheduler = await cluster.scheduler(patience_seconds=1)
    box = await scheduler.create()
    await scheduler.do("Suspend", box)
    worker.refusals[None] = Reason.UNAVAILABLE
    resume = asyncio.create_task(scheduler.do("Resume", box))
    await eventually(lambda: len(worker.starts) > 1)
    real = await cut_off(scheduler, worker)
    with refused(Reason.UNAVAILABLE):
        await resume
    await asyncio.sleep(1)  # The reconciler takes it over.
    worker.address, worker.refusals = real, {}
    await scheduler.heartbeat()
    await scheduler.reaches(box, "running")
    assert box.id in worker.machines and not two.starts
    assert "resume_failed" not in await scheduler.kinds(box)


@pytest.mark.parametrize("code", [grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN])
async def test_a_call_that_broke_off_is_no_refusal(cluster, worker, two, code):
    scheduler = await cluster.scheduler()
    box = await scheduler.create()
    await scheduler.do("Suspend", box)
    reset = grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata())
    worker.fail("StartMachine", from_rpc_error(reset, "vmm").reason)
    assert (await scheduler.do("Resume", box)).worker_id == "one" and not two.starts
