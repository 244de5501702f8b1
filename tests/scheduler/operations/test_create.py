import asyncio
from types import SimpleNamespace

import pytest

from caisson_lib.base.errors import CaissonError, Reason
from caisson_scheduler.model.shape import Shape
from caisson_scheduler.operations import catalog
from tests.scheduler.cluster import eventually, refused
from tests.scheduler.stand_ins import DEFAULT_SHAPE, LOST

POLICY = {"allow": [{"host": "example.com"}]}


async def warm(scheduler, count):
    async def filled():
        (worker,) = (await scheduler.call("ListWorkers")).workers
        return sum(pool.warm for pool in worker.pools) == count

    await eventually(filled)


@pytest.fixture
async def pooled(cluster):
    """A scheduler with two warm VMs and no sandbox."""
    scheduler = await cluster.scheduler(pool_size=2)
    await scheduler.do("Delete", await scheduler.create())
    await warm(scheduler, 2)
    return scheduler


async def test_a_sandbox_is_created_and_deleted_without_the_vault(scheduler, worker, vault):
    # Only the first use of a tenant's key needs it.
    await scheduler.do("Delete", await scheduler.create(env={"A": "a"}))
    vault.calls.clear()
    box = await scheduler.create(env={"A": "b"}, labels={"team": "x"})
    assert (box.template, box.shape, box.worker_id) == ("base", DEFAULT_SHAPE, "one")
    assert box.timers.idle_suspend_seconds == 6 * 3600
    assert worker.machines[box.id].binding.env == {"A": "b"}
    assert (await scheduler.call("LocateSandbox", sandbox_id=box.id)).address == worker.address
    await scheduler.do("Delete", box)
    await scheduler.do("Delete", box)
    assert await scheduler.kinds(box) == ["created", "deleted"]
    assert not worker.machines
    assert not vault.calls
    with refused(Reason.SANDBOX_NOT_FOUND, "was deleted"):
        await scheduler.call("LocateSandbox", sandbox_id=box.id)


async def test_a_policy_goes_through_the_vault(scheduler, worker, vault):
    box = await scheduler.create(policy=POLICY, secrets=["TOKEN"])
    assert vault.grants[box.id].worker_id == "one"
    assert worker.machines[box.id].binding.grant.placeholders == {"TOKEN": f"TOKEN-of-{box.id}"}
    await scheduler.do("Delete", box)
    assert not vault.grants


async def test_a_refused_create_leaves_nothing_and_frees_its_key(cluster, scheduler, vault):
    vault.fail("IssueGrant", Reason.POLICY_REFUSED)
    with refused(Reason.POLICY_REFUSED):
        await scheduler.create(policy=POLICY, idempotency_key="k")
    assert await scheduler.listed() == await scheduler.events() == []
    await cluster.is_empty()
    box = await scheduler.create(policy=POLICY, idempotency_key="k")
    assert await scheduler.listed() == [box.id]


@pytest.mark.parametrize(
    ("fields", "reason", "saying"),
    [
        ({"template": "nope"}, Reason.TEMPLATE_NOT_FOUND, "base, data"),
        ({"template": "a\0b"}, Reason.TEMPLATE_NOT_FOUND, "base, data"),
        ({"shape": {"memory_mib": 64}}, Reason.IMPOSSIBLE_SIZE, "at least 128"),
        ({"shape": {"cpus": 2**32 - 1}}, Reason.IMPOSSIBLE_SIZE, "allows 4 CPUs"),
        ({"template": "data", "require_prepared": True}, Reason.TEMPLATE_NOT_READY, "Prepare"),
        ({"volumes": [{"volume": "v\0", "path": "/v"}]}, Reason.NOT_FOUND, "no volume"),
        ({"secrets": ["a\0"]}, Reason.INVALID_ARGUMENT, "NUL"),
        ({"caller": "a", "scope": "b"}, Reason.PERMISSION_DENIED, "cannot act"),
    ],
)
async def test_bad_requests_are_refused_by_name(scheduler, fields, reason, saying):
    with refused(reason, saying):
        await scheduler.create(**fields)
    assert await scheduler.listed() == []


async def test_an_unprepared_template_is_prepared(scheduler, worker):
    box = await scheduler.create(template="data")
    assert "PrepareBase" in worker.calls
    assert list(worker.machines) == await scheduler.listed() == [box.id]
    # No heartbeat has told of it yet.
    await scheduler.create(template="data", require_prepared=True)


async def test_a_template_that_is_rebuilt_during_a_create_starts_as_its_new_build(
    scheduler, worker, monkeypatch
):
    async def built_version(*_):
        key = "@new" if worker.preparations else "@old"
        return SimpleNamespace(key=key, shape=Shape(1, 512, 4096))

    monkeypatch.setattr(catalog.Catalog, "built_version", built_version)
    worker.prepared |= {"@old": [], "@new": [DEFAULT_SHAPE]}
    await scheduler.create(template="mine")
    assert [start.template for start in worker.starts] == ["@old", "@new"]


async def test_two_schedulers_never_overfill_a_worker(cluster, worker):
    worker.capacity.memory_mib = 512 * 5
    both = [await cluster.scheduler(pool_size=2), await cluster.scheduler(pool_size=2)]
    first = await both[0].create()
    await warm(both[0], 2)
    creates = (both[number % 2].create() for number in range(12))
    results = await asyncio.gather(*creates, return_exceptions=True)
    errors = [result.reason for result in results if isinstance(result, CaissonError)]
    assert errors == [Reason.NO_CAPACITY] * 8
    await both[1].do("Suspend", first)
    await both[0].create()
    with refused(Reason.NO_CAPACITY, "Suspend or delete"):
        await both[0].do("Resume", first)
    await eventually(lambda: len(worker.machines) == 5)


async def test_one_key_makes_one_sandbox(cluster, pooled):
    other = await cluster.scheduler(pool_size=2)
    await warm(pooled, 2)
    boxes = await asyncio.gather(*(s.create(idempotency_key="k") for s in [pooled, other] * 3))
    assert {box.id for box in boxes} == set(await pooled.listed()) == {boxes[0].id}
    with refused(Reason.INVALID_ARGUMENT, "different request"):
        await pooled.create(idempotency_key="k", env={"A": "b"})
    assert (await pooled.create(idempotency_key="k", caller="other")).id != boxes[0].id


async def test_a_claim_is_one_call_to_the_worker_and_the_pool_refills(pooled, worker):
    waiting = set(worker.machines)
    worker.calls.clear()
    box = await pooled.create()
    assert box.from_pool
    assert box.id in waiting
    assert next(call for call in worker.calls if call != "ListMachines") == "BindMachine"
    await warm(pooled, 2)
    assert worker.calls.count("StartMachine") == 1
    assert not (await pooled.create(skip_pool=True)).from_pool


async def test_a_create_does_not_wait_for_a_refill(pooled, worker):
    refill = worker.gate("StartMachine")
    await pooled.create()
    await refill.reached.wait()
    assert [(await pooled.create()).from_pool for _ in range(2)] == [True, False]
    refill.open()


async def test_a_dead_warm_vm_gives_way_to_a_fresh_start(pooled, worker):
    worker.fail("BindMachine", Reason.SANDBOX_LOST)
    box = await pooled.create(idempotency_key="k")
    assert not box.from_pool
    assert await pooled.listed() == [box.id]


async def test_warm_vms_that_die_or_predate_a_restart_are_replaced(pooled, worker):
    before = set(worker.machines)
    for machine in worker.machines.values():
        machine.state = LOST
    await eventually(lambda: len(worker.machines) == 2 and not before & set(worker.machines))
    before = set(worker.machines)
    await pooled.restart(pool_size=2)
    await eventually(lambda: len(worker.machines) == 2 and not before & set(worker.machines))


async def test_warm_vms_give_way_to_a_sandbox(pooled, worker):
    box = await pooled.create(shape={"memory_mib": worker.capacity.memory_mib})
    assert list(worker.machines) == [box.id]


async def test_lists_are_paged_filtered_and_scoped(scheduler):
    ids = [
        (await scheduler.create(caller=scope, labels={"n": str(number % 2)})).id
        for number, scope in enumerate(["acme", "acme/a", "acme/b", "acmeish", ""])
    ]
    first = await scheduler.call("ListSandboxes", page_size=3)
    rest = await scheduler.call("ListSandboxes", page_size=3, page_token=first.next_page_token)
    assert [box.id for box in [*first.sandboxes, *rest.sandboxes]] == ids[::-1]
    assert not rest.next_page_token
    assert await scheduler.listed(caller="acme") == ids[2::-1]
    assert await scheduler.listed(labels=["n=1"]) == [ids[3], ids[1]]
    assert await scheduler.listed(labels=["n=1", "n=0"]) == []
    assert [event.sandbox_id for event in await scheduler.events(caller="acme")] == ids[:3]
    for method in ("GetSandbox", "DeleteSandbox", "LocateSandbox", "CreateSnapshot"):
        for sandbox_id in (ids[3], "a\0"):
            with refused(Reason.SANDBOX_NOT_FOUND):
                await scheduler.call(method, caller="acme", sandbox_id=sandbox_id)
    with refused(Reason.INVALID_ARGUMENT, "key=value"):
        await scheduler.listed(labels=["n"])
    with refused(Reason.INVALID_ARGUMENT, "page_token"):
        await scheduler.listed(page_token="x")
