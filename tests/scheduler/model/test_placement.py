from dataclasses import replace
from datetime import UTC, datetime
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.scheduler.v1.fleet_pb2 import HeartbeatRequest
from caisson_scheduler.model.placement import place, ranks, shard_of, shortlist
from caisson_scheduler.model.pool_sizing import (
    RARE_COUNT,
    Pool,
    PoolKey,
    PoolUse,
    allocate,
    choose,
    next_fill,
    surplus,
    target,
    to_prepare,
)
from caisson_scheduler.model.shape import Shape
from caisson_scheduler.model.worker import PlacementRequest, WarmVm, Worker

SHAPES = [Shape(1, memory, 1024) for memory in (128, 512, 2048)] + [Shape(8, 128, 1024)]
KEYS = [PoolKey("base", shape) for shape in SHAPES]


def worker(name="a", memory=4096, slots=8, used=0, sandboxes=0, warm=(), online=True, cpus=4):
    report = HeartbeatRequest(
        worker_id=name,
        max_bases=4,
        capacity={"cpus": cpus, "memory_mib": memory, "sandboxes": slots, "disk_mib": 4096},
        templates=[{"name": "base", "prepared_shapes": [shape.to_proto() for shape in SHAPES]}],
    )
    return Worker(report, online, datetime.now(UTC), used, sandboxes, tuple(warm))


@st.composite
def fleets(draw):
    return [
        worker(
            name,
            memory=draw(st.sampled_from([1024, 4096])),
            slots=draw(st.integers(1, 8)),
            used=draw(st.integers(0, 4096)),
            sandboxes=draw(st.integers(0, 4)),
            online=draw(st.booleans()),
            cpus=draw(st.sampled_from([4, 8])),
            warm=[
                WarmVm(f"{name}{number}", "base", shape, draw(st.booleans()))
                for number, shape in enumerate(draw(st.lists(st.sampled_from(SHAPES), max_size=4)))
            ],
        )
        for name in "abc"[: draw(st.integers(1, 3))]
    ]


def could_hold(each, shape):
    return shape.cpus <= each.report.capacity.cpus and (
        shape.memory_mib <= each.report.capacity.memory_mib
    )


def spare_slots(each, shape):
    by_slots = each.report.capacity.sandboxes - each.sandboxes
    return max(0, min(each.free_memory_mib // shape.memory_mib, by_slots))


@given(fleets(), st.sampled_from(SHAPES), st.integers(1, 6))
def test_sandboxes_are_placed_exactly_when_they_fit_without_the_warm_vms(fleet, shape, count):
    able = [each for each in fleet if could_hold(each, shape)]
    online = [each for each in able if each.online]
    if sum(spare_slots(each, shape) for each in online) < count:
        with pytest.raises(CaissonError) as caught:
            place(fleet, PlacementRequest(shape, "base"), count)
        full = Reason.NO_CAPACITY if online else Reason.UNAVAILABLE
        assert caught.value.reason == (full if able else Reason.IMPOSSIBLE_SIZE)
        return
    placements = place(fleet, PlacementRequest(shape, "base"), count)
    assert len(placements) == count
    for each in fleet:
        if here := [placement for placement in placements if placement.worker.id == each.id]:
            assert each in online
            kept = set(each.warm) - {warm for placement in here for warm in placement.evicted}
            memory = len(here) * shape.memory_mib + sum(warm.shape.memory_mib for warm in kept)
            assert memory <= each.free_memory_mib
            assert each.sandboxes + len(here) + len(kept) <= each.report.capacity.sandboxes


def test_no_more_warm_vms_go_than_must_and_unready_ones_first():
    warm = [WarmVm(name, "base", SHAPES[1], name != "starting") for name in ("a", "starting", "b")]
    assert place([worker(memory=2048, warm=warm)], PlacementRequest(SHAPES[1]))[0].evicted == ()
    assert place([worker(memory=1536, warm=warm)], PlacementRequest(SHAPES[1]))[0].evicted == (
        warm[1],
    )


def test_a_sandbox_goes_back_to_its_worker_or_else_to_the_emptiest():
    fleet = [worker("a", used=2048), worker("b")]
    assert place(fleet, PlacementRequest(SHAPES[1], prefer="a"))[0].worker.id == "a"
    assert place(fleet, PlacementRequest(SHAPES[1]))[0].worker.id == "b"


@given(fleets(), st.lists(st.sampled_from(KEYS), unique=True), st.integers(0, 3))
def test_a_refill_takes_only_spare_capacity_and_is_never_surplus(fleet, keys, size):
    each, wanted = fleet[0], dict.fromkeys(keys, size)
    if key := next_fill(each, wanted):
        new = WarmVm("new", *key, ready=False)
        after = replace(each, warm=(*each.warm, new))
        assert new not in surplus(after, wanted)
        assert sum(warm.shape.memory_mib for warm in after.warm) <= each.free_memory_mib
        assert each.sandboxes + len(after.warm) <= each.report.capacity.sandboxes
        assert next_fill(after, wanted) is None


def test_the_emptiest_pool_is_filled_first_and_an_unwanted_one_is_emptied():
    warm = [WarmVm("a", *KEYS[0], ready=True), WarmVm("b", *KEYS[2], ready=True)]
    assert next_fill(worker(warm=warm), dict.fromkeys(KEYS[:2], 2)) == KEYS[1]
    assert surplus(worker(warm=warm), dict.fromkeys(KEYS[:2], 2)) == [warm[1]]


def chosen(fleet, **request):
    return place(fleet, PlacementRequest(SHAPES[1], **request))[0].worker.id


def reporting(each, **fields):
    each.report.MergeFrom(HeartbeatRequest(**fields))
    return each


def test_busy_cpus_count_against_a_worker():
    assert chosen([replace(worker("a"), used_cpus=8), worker("b", used=512)]) == "b"


def test_a_cached_snapshot_draws_a_sandbox_until_its_worker_is_much_busier():
    cached = reporting(worker("a", used=2048), cached_snapshots=["image"])
    assert chosen([cached, worker("b")], object_id="image") == "a"
    assert chosen([cached, worker("b")], object_id="other") == "b"
    assert chosen([replace(cached, used_cpus=12), worker("b")], object_id="image") == "b"


def test_a_resume_goes_to_the_worker_that_has_its_files_if_that_can_take_it():
    busy, asked = replace(worker("a", used=2048), used_cpus=12), {"prefer": "a", "has_files": True}
    assert chosen([busy, worker("b")], prefer="a", template="") == "b"
    assert chosen([busy, worker("b")], template="", **asked) == "a"
    for unfit in ({"draining": "drain"}, {"silent_seconds": 10}, {"used_memory_mib": 1 << 20}):
        assert chosen([replace(busy, **unfit), worker("b")], template="", **asked) == "b"


def test_a_worker_that_has_missed_heartbeats_or_drains_is_passed_over():
    busy = worker("b", used=3000)
    assert chosen([replace(worker("a"), silent_seconds=10), busy]) == "b"
    assert chosen([replace(worker("a"), draining="drain"), busy], prefer="a") == "b"
    with pytest.raises(CaissonError, match="being drained") as caught:
        chosen([replace(busy, draining="leave")])
    assert caught.value.reason == Reason.NO_CAPACITY


def test_a_snapshot_waits_for_its_platform_unless_the_fleet_has_none_of_it():
    old, new = reporting(worker("a", used=3000), platform="old"), worker("b")
    assert chosen([old, new], platform="old") == "a"
    with pytest.raises(CaissonError, match="no room"):
        chosen([replace(old, used_memory_mib=4096), new], platform="old")
    assert chosen([replace(old, online=False, lost=True), new], platform="old") == "b"


@given(fleets(), st.sampled_from(SHAPES), st.integers())
def test_a_shortlist_has_capacity_whenever_the_fleet_has(fleet, shape, seed):
    request = PlacementRequest(shape, "base")
    try:
        place(fleet, request)
    except CaissonError:
        return
    names = shortlist(ranks(fleet, request), request, 1, Random(seed))
    assert place([each for each in fleet if each.id in names], request)


@given(
    st.floats(0, 1e9), st.floats(0, 1e3), st.integers(0, 200), st.integers(1, 9), st.integers(0, 9)
)
def test_a_pool_follows_demand_between_its_bounds(demand, more, workers, least, most):
    size = target(demand, workers, least, most)
    assert least <= size <= target(demand + more, workers, least, most) <= max(least, most)
    assert target(0, workers, least, most) == least
    assert target(1e9, workers, least, most) == max(least, most)


def test_a_worker_prepares_what_others_have_unless_it_drains():
    key = PoolKey("base", Shape(2, 256, 1024))
    assert to_prepare(worker(), [KEYS[0], key]) == [key]
    assert not to_prepare(worker(), [*KEYS[:2], key])
    assert not to_prepare(worker(), [KEYS[0], PoolKey("unknown", SHAPES[0])])
    assert not to_prepare(replace(worker(), draining="drain"), [key])


@given(st.sets(st.text("abc123", min_size=1)), st.sets(st.integers(1, 99), min_size=1))
def test_each_worker_is_reconciled_by_one_scheduler(names, live_replicas):
    fleet, live_replicas = [worker(name) for name in names], sorted(live_replicas)
    shards = [
        each.id for number in live_replicas for each in shard_of(fleet, live_replicas, number)
    ]
    assert sorted(shards) == sorted(names)


def test_an_unhealthy_worker_is_tried_only_if_there_is_no_other():
    ill, busy = reporting(worker("a"), problem="Its disk is full."), worker("b", used=3000)
    assert chosen([ill, busy], prefer="a") == "b"
    assert chosen([ill]) == "a"
    with pytest.raises(CaissonError, match="no room"):
        chosen([ill, replace(busy, used_memory_mib=4096)])
    with pytest.raises(CaissonError, match="cannot start VMs"):
        chosen([ill], healthy_only=True)
    assert next_fill(ill, {KEYS[0]: 1}) is None
    assert not to_prepare(ill, [PoolKey("base", Shape(2, 256, 1024))])


USES = st.dictionaries(
    st.tuples(st.sampled_from("abc"), st.integers(0, 9)),
    st.tuples(st.floats(0, 1e6), st.booleans()),
)


@given(USES, st.integers(1, 9))
def test_each_tenant_gets_its_share_of_pools_whatever_others_ask(asked, limit):
    uses = [
        PoolUse(tenant, PoolKey(f"t{number}", SHAPES[0]), *rest)
        for (tenant, number), rest in asked.items()
    ]
    kept, tenants = choose(uses, limit), {use.tenant for use in uses}
    assert len(kept) == min(limit, len({use.key for use in uses}))
    for tenant in tenants:
        own = [use for use in uses if use.tenant == tenant]
        assert choose(own, limit // len(tenants)).keys() <= kept.keys()


def test_a_tenant_with_many_templates_of_few_uses_has_no_pool_for_those():
    def use(tenant, template, popularity):
        return PoolUse(tenant, PoolKey(template, SHAPES[0]), popularity, True)

    tasks = [use("a", f"@task{number}", 3) for number in range(RARE_COUNT + 1)]
    others = [use("a", "base", 1), use("a", "@busy", 20), use("b", "@quiet", 1)]
    assert choose([*tasks, *others], 99).keys() == {each.key for each in others}
    assert len(choose([*tasks[1:], *others], 99)) == RARE_COUNT + len(others)


@given(
    fleets(),
    st.dictionaries(st.sampled_from(KEYS), st.tuples(st.text("ab", max_size=1), st.integers(0, 9))),
)
def test_an_allocation_fits_and_leaves_no_usable_capacity(fleet, wanted):
    each, wanted = fleet[0], {key: Pool(*pool) for key, pool in wanted.items()}
    allocated = allocate(each, wanted)
    warm = [WarmVm("", *key, True) for key, count in allocated.items() for _ in range(count)]
    assert not warm or each.fits(warm[0].shape, warm[1:])
    for key, pool in wanted.items():
        assert allocated[key] == pool.target or not each.fits(key.shape, warm)
        assert allocated[key] <= pool.target


def test_one_tenants_large_warm_vms_make_way_for_anothers():
    large = [WarmVm(name, *KEYS[2], ready=True) for name in "ab"]
    allocated = allocate(worker(warm=large), {KEYS[2]: Pool("big", 8), KEYS[1]: Pool("small", 2)})
    assert allocated == {KEYS[2]: 1, KEYS[1]: 2}
    assert surplus(worker(warm=large), allocated) == large[1:]
