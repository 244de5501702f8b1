from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.errors import CaissonError, Reason
from caisson_proto.scheduler.v1.fleet_pb2 import HeartbeatRequest
from caisson_scheduler.placement import Warm, Worker, place
from caisson_scheduler.pool_plan import PoolKey, next_fill, surplus
from caisson_scheduler.shapes import Size

SIZES = [Size(1, memory, 1024) for memory in (128, 512, 2048)] + [Size(8, 128, 1024)]
KEYS = [PoolKey("base", size) for size in SIZES]


def worker(name="a", memory=4096, slots=8, used=0, sandboxes=0, warm=(), online=True, cpus=4):
    report = HeartbeatRequest(
        worker_id=name,
        capacity={"cpus": cpus, "memory_mib": memory, "sandboxes": slots, "disk_mib": 4096},
        templates=[{"name": "base", "prepared_shapes": [size.to_proto() for size in SIZES]}],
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
                Warm(f"{name}{number}", "base", size, draw(st.booleans()))
                for number, size in enumerate(draw(st.lists(st.sampled_from(SIZES), max_size=4)))
            ],
        )
        for name in "abc"[: draw(st.integers(1, 3))]
    ]


def could_hold(each, size):
    return size.cpus <= each.report.capacity.cpus and (
        size.memory_mib <= each.report.capacity.memory_mib
    )


def room_for(each, size):
    by_slots = each.report.capacity.sandboxes - each.sandboxes
    return max(0, min(each.free_memory_mib // size.memory_mib, by_slots))


@given(fleets(), st.sampled_from(SIZES), st.integers(1, 6))
def test_sandboxes_are_placed_exactly_when_they_fit_without_the_warm_vms(fleet, size, count):
    able = [each for each in fleet if could_hold(each, size)]
    online = [each for each in able if each.online]
    if sum(room_for(each, size) for each in online) < count:
        with pytest.raises(CaissonError) as caught:
            place(fleet, size, count, "base")
        full = Reason.NO_CAPACITY if online else Reason.UNAVAILABLE
        assert caught.value.reason == (full if able else Reason.IMPOSSIBLE_SIZE)
        return
    placements = place(fleet, size, count, "base")
    assert len(placements) == count
    for each in fleet:
        if here := [placement for placement in placements if placement.worker.id == each.id]:
            assert each in online
            kept = set(each.warm) - {warm for placement in here for warm in placement.evicted}
            memory = len(here) * size.memory_mib + sum(warm.size.memory_mib for warm in kept)
            assert memory <= each.free_memory_mib
            assert each.sandboxes + len(here) + len(kept) <= each.report.capacity.sandboxes


def test_no_more_warm_vms_go_than_must_and_unready_ones_first():
    warm = [Warm(name, "base", SIZES[1], name != "starting") for name in ("a", "starting", "b")]
    assert place([worker(memory=2048, warm=warm)], SIZES[1])[0].evicted == ()
    assert place([worker(memory=1536, warm=warm)], SIZES[1])[0].evicted == (warm[1],)


def test_a_sandbox_goes_back_to_its_worker_or_else_to_the_emptiest():
    fleet = [worker("a", used=2048), worker("b")]
    assert place(fleet, SIZES[1], prefer="a")[0].worker.id == "a"
    assert place(fleet, SIZES[1])[0].worker.id == "b"


@given(fleets(), st.lists(st.sampled_from(KEYS), unique=True), st.integers(0, 3))
def test_a_refill_takes_only_spare_room_and_is_never_surplus(fleet, wanted, target):
    each = fleet[0]
    if key := next_fill(each, wanted, target):
        new = Warm("new", *key, ready=False)
        after = Worker(**vars(each) | {"warm": (*each.warm, new)})
        assert new not in surplus(after, wanted, target)
        assert sum(warm.size.memory_mib for warm in after.warm) <= each.free_memory_mib
        assert each.sandboxes + len(after.warm) <= each.report.capacity.sandboxes
        assert next_fill(after, wanted, target) is None


def test_the_emptiest_pool_is_filled_first_and_an_unwanted_one_is_emptied():
    warm = [Warm("a", *KEYS[0], ready=True), Warm("b", *KEYS[2], ready=True)]
    assert next_fill(worker(warm=warm), KEYS[:2], 2) == KEYS[1]
    assert surplus(worker(warm=warm), KEYS[:2], 2) == [warm[1]]
