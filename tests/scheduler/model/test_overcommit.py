"""Placement by real use, and what a worker that is short of memory gives up."""

from dataclasses import replace
from datetime import timedelta

from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.base.errors import CaissonError
from caisson_proto.scheduler.v1.fleet_pb2 import MemoryReport
from caisson_proto.vmm.v1 import machine_pb2 as pb
from caisson_scheduler.model.drift import VmRecord
from caisson_scheduler.model.placement import place
from caisson_scheduler.model.preemption import Preempted, relief
from caisson_scheduler.model.shape import Shape
from caisson_scheduler.model.states import State
from caisson_scheduler.model.timers import Timers
from caisson_scheduler.model.worker import Need, PlacementRequest, WarmVm
from tests.scheduler.model.test_placement import worker

HALF = Shape(1, 512, 1024)
USUAL, RESERVED = PlacementRequest(HALF), PlacementRequest(HALF, need=Need.RESERVED)


def measured(count=0, each=0, name="a", overcommit=4, warm=(), **fields):
    """A worker of 2 GiB whose last report covers all that it has."""
    found = worker(name, memory=2048, slots=99, used=count * 512, sandboxes=count, warm=warm)
    vms = count + len(warm)
    free = 2048 - vms * each
    report = MemoryReport(
        overcommit=overcommit,
        free_mib=max(free, 0),
        spare_mib=max(free - 256, 0),
        short=free < 128 and vms > 4,
        measured_vms=vms,
        measured_mib=vms * 512,
        **fields,
    )
    found.report.memory.CopyFrom(report)
    return found


def room(on, request=USUAL):
    for count in range(99):
        try:
            place([on], request, count + 1)
        except CaissonError:
            break
    return count


def test_idle_sandboxes_fit_up_to_the_ratio_and_an_older_worker_reserves():
    assert [room(measured(overcommit=ratio)) for ratio in (1, 2, 4)] == [4, 8, 16]
    assert room(worker(memory=2048, slots=99)) == 4


def test_a_burst_that_no_report_covers_is_bounded_by_what_is_spare():
    assert room(measured(overcommit=64)) == 1792 // 64
    assert [room(measured(8, each)) for each in (70, 200, 250)] == [8, 3, 0]


def test_reserved_memory_is_not_promised_twice():
    assert room(measured(), RESERVED) == 4
    assert room(measured(8, 70), RESERVED) == 2


def test_the_worker_with_less_real_use_is_chosen():
    (placement,) = place([measured(5, 300, "a"), measured(7, 70, "b")], USUAL)
    assert placement.worker.id == "b"


def test_a_warm_vm_is_evicted_for_the_last_spare_memory():
    warm = WarmVm("w", "base", HALF, ready=True)
    assert place([measured(7, 220, warm=[warm])], USUAL)[0].evicted == (warm,)
    assert place([measured(7, 70, warm=[warm])], USUAL)[0].evicted == ()


def test_a_preempted_sandbox_waits_for_its_whole_size_and_then_takes_a_turn():
    crowded = measured(16, 120)
    soon = crowded.heartbeat_time + timedelta(seconds=1)
    whole = PlacementRequest(HALF, need=Need.WHOLE, turn_time=soon)
    assert measured(16, 70).takes(whole) and not measured(16, 70).takes(USUAL)
    assert not crowded.takes(whole) and replace(crowded, heartbeat_time=soon).takes(whole)
    assert not measured(16, 120, holding=True).takes(PlacementRequest(HALF, need=Need.TURN))


@given(st.integers(0, 20), st.integers(0, 512), st.sampled_from([1, 1.5, 4]))
def test_new_sandboxes_never_pass_the_ratio_nor_go_to_a_worker_that_is_short(count, each, ratio):
    on = measured(count, each, overcommit=ratio)
    if more := room(on):
        assert (count + more) * 512 <= 2048 * ratio and not on.report.memory.short
    assert more == max(on.free_memory_mib, 0) // 512
    assert room(on.emptied()) == room(measured(overcommit=ratio))


def vm(name, mib, idle=0, state=State.RUNNING, reserved=False, **fields):
    status = pb.MachineStatus(
        machine={"sandbox_id": name, "epoch": 1}, memory_mib=mib, idle_seconds=idle, **fields
    )
    return status, VmRecord(name, 1, 1, state, False, Timers(), 999, "", reserved)


def given_up(shortfall, vms, leaving=()):
    records = [record for _, record in vms if record.id != "warm"]
    chosen = relief(shortfall, [status for status, _ in vms], records, ["warm"], leaving)
    return [*chosen.warm_ids, *(record.id for record, _ in chosen.sandboxes)]


CROWD = [
    vm("held", 100, held_seconds=3),
    vm("upload", 400, has_unresumable_call=True),
    vm("large", 300),
    vm("idle", 100, idle=10),
    vm("reserved", 500, idle=999, reserved=True),
    vm("idlest", 100, idle=60),
    vm("warm", 100),
]


def test_warm_vms_go_first_then_the_idlest_then_the_largest():
    order = ["warm", "idlest", "idle", "large", "held", "upload"]
    assert [given_up(mib, CROWD) for mib in (1, 101, 301, 9999)] == [
        order[:n] for n in (1, 2, 4, 6)
    ]


def test_busy_sandboxes_stay_while_none_is_held():
    assert given_up(9999, CROWD[1:]) == ["warm", "idlest", "idle"]


def test_what_is_on_its_way_out_counts_as_freed():
    assert given_up(400, CROWD, leaving=["large"]) == ["warm"]


@given(
    st.integers(1, 3000),
    st.lists(
        st.tuples(
            st.integers(1, 512),
            st.integers(0, 20),
            st.sampled_from([State.RUNNING, State.PAUSED, State.LOST, State.STARTING]),
            st.booleans(),
        )
    ),
)
def test_no_more_is_given_up_than_is_lacking(shortfall, drawn):
    vms = [vm(str(n), *each, held_seconds=n % 3 * 2) for n, each in enumerate(drawn)]
    statuses = [status for status, _ in vms]
    chosen = relief(shortfall, statuses, [record for _, record in vms], []).sandboxes
    assert sum(statuses[int(record.id)].memory_mib for record, _ in chosen[:-1]) < shortfall
    for record, doing in chosen:
        assert not record.reserve_memory and record.state in (State.RUNNING, State.PAUSED)
        assert (doing is Preempted.PAUSED) == (record.state is State.PAUSED)
        assert doing is not Preempted.IDLE or not statuses[int(record.id)].held_seconds


def test_a_preempted_sandbox_goes_back_to_its_files_only_if_there_is_room_to_spare():
    request = PlacementRequest(HALF, prefer="a", has_files=True, need=Need.TURN)
    for each, chosen in ((70, "a"), (250, "b")):
        assert place([measured(8, each), measured(name="b")], request)[0].worker.id == chosen
