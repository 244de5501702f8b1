"""What the scheduler relies on in MachineService, one rule a test.

The real vmm and the scheduler's stand-in must pass every rule. The benchmark's worker serves only
BENCHMARK_CALLS, and has no guests and no store. It must pass the rules marked `every_worker`.
"""

from contextlib import AsyncExitStack

import pytest

from caisson_bench.scale.worker import SimulatedMachines
from caisson_lib.base.errors import Reason
from caisson_lib.rpc.dial import dial
from caisson_lib.rpc.serve import serve
from caisson_proto.api.v1.sandbox_pb2 import Shape
from caisson_proto.vmm.v1 import machine_pb2 as pb
from tests.scheduler import stand_ins
from tests.scheduler.cluster import refused
from tests.scheduler.stand_ins import LOST, PAUSED, RUNNING
from tests.support.installation import Installation
from tests.support.worker import SHAPE, Worker
from tests.vmm.rpc.implementations import (
    VOLUME,
    MachineClient,
    RealGuests,
    StandInGuests,
    new_id,
    new_ref,
)

SERVICE = pb.DESCRIPTOR.services_by_name["MachineService"]
BENCHMARK_CALLS = {"StartMachine", "BindMachine", "DestroyMachine", "ListMachines"}
UNPREPARED = Shape(cpus=1, memory_mib=320, disk_mib=512)
A_DAY = 86400
# The calls that change a machine which is there, with the other fields that each requires.
CHANGES = {
    "PauseMachine": {},
    "UnpauseMachine": {},
    "SnapshotMachine": {"snapshot_id": "neverstored"},
    "SaveVolumes": {},
    "GrowMachineDisk": {"disk_mib": 1024},
}

VMM = pytest.param("vmm", marks=pytest.mark.vm)
every_worker = pytest.mark.parametrize("kind", [VMM, "stand-in", "benchmark"])
full_workers = pytest.mark.parametrize("kind", [VMM, "stand-in"])


@pytest.fixture(scope="module")
def vmm():
    # Its default shape is SHAPE, so that only one base is booted.
    defaults = {"default_memory_mib": SHAPE.memory_mib, "default_disk_mib": SHAPE.disk_mib}
    settings = {"scheduler": {"pool_size": 0, **defaults}}
    with Installation(settings) as installation, Worker(installation) as worker:
        worker.prepare()
        yield worker


@pytest.fixture
def implementation(kind, request, tmp_path):
    if kind == "vmm":
        return request.getfixturevalue("vmm")
    if kind == "benchmark":
        return SimulatedMachines(tmp_path / "machines", SHAPE)
    stand_in = stand_ins.Worker(address="")
    stand_in.prepared["base"] = [SHAPE]
    return stand_in


@pytest.fixture
async def worker(kind, implementation):
    async with AsyncExitStack() as stack:
        if kind == "vmm":
            address = implementation.home.socket("vmm")
        else:
            port = await stack.enter_async_context(serve("127.0.0.1:0", {SERVICE: implementation}))
            address = f"127.0.0.1:{port}"
        client = MachineClient(await stack.enter_async_context(dial(address, "vmm")))
        yield client
        await client.destroy_all()


@pytest.fixture
def guests(kind, implementation, worker):
    return RealGuests(implementation, worker) if kind == "vmm" else StandInGuests(implementation)


@pytest.fixture
async def ref(worker):
    return await worker.start()


@pytest.fixture
async def lost(guests, ref):
    await guests.crash(ref)
    return ref


@pytest.fixture
async def writer(worker, guests):
    """A machine with a volume, on which it has written `first`."""
    await worker.call("FormatVolume", revision_id=(empty := new_id()), size_mib=16)
    ref = await worker.start(volumes=mounting(empty))
    guests.write(ref, "first", VOLUME)
    return ref


def mounting(revision_id):
    return [{"path": VOLUME, "revision_id": revision_id}]


def older(ref):
    return pb.MachineRef(sandbox_id=ref.sandbox_id, epoch=ref.epoch - 1)


def newer(ref):
    return pb.MachineRef(sandbox_id=ref.sandbox_id, epoch=ref.epoch + 1)


async def refuses_every_change(worker, ref, reason):
    for method, fields in CHANGES.items():
        with refused(reason):
            await worker.call(method, machine=ref, **fields)


def test_the_stand_ins_serve_the_calls_that_this_suite_says():
    calls = set(SERVICE.methods_by_name)
    assert calls & vars(SimulatedMachines).keys() == BENCHMARK_CALLS
    assert calls <= {name.removeprefix("_") for name in vars(stand_ins.Worker)}


# Starting


@every_worker
async def test_a_started_machine_is_listed_as_running(worker, ref):
    (status,) = await worker.listed(ref)
    assert (status.machine, status.state, status.lost_reason) == (ref, RUNNING, "")


@every_worker
async def test_a_start_can_be_repeated(worker, ref):
    await worker.start(ref)
    assert await worker.state(ref) == RUNNING


@full_workers
async def test_a_repeated_start_leaves_the_machine_as_it_is(worker, ref):
    await worker.call("PauseMachine", machine=ref)
    await worker.start(ref)
    assert await worker.state(ref) == PAUSED


@every_worker
async def test_a_start_with_a_newer_epoch_replaces_the_machine(worker, ref):
    await worker.start(newer(ref))
    assert await worker.state(newer(ref)) == RUNNING


@every_worker
async def test_a_refused_start_leaves_the_older_machine(worker, ref):
    with refused(Reason.TEMPLATE_NOT_READY):
        await worker.start(newer(ref), shape=UNPREPARED)
    assert await worker.state(ref) == RUNNING


@every_worker
async def test_a_shape_without_a_base_is_not_ready(worker):
    with refused(Reason.TEMPLATE_NOT_READY):
        await worker.start(ref := new_ref(), shape=UNPREPARED)
    assert not await worker.listed(ref)


@every_worker
@pytest.mark.parametrize("template", ["unknown", "@deleted"])
async def test_an_unknown_template_does_not_start(worker, template):
    with refused(Reason.TEMPLATE_NOT_FOUND):
        await worker.start(template=template)


@full_workers
async def test_an_unknown_template_is_not_prepared(worker):
    with refused(Reason.TEMPLATE_NOT_FOUND):
        await worker.prepare("unknown")


@full_workers
async def test_a_prepared_base_is_not_made_again(worker):
    assert await worker.prepare("base") == []


@full_workers
async def test_own_disks_that_are_not_here_are_not_found(worker):
    with refused(Reason.NOT_FOUND):
        await worker.start(own_disks=True)


# Claiming, and machines that a call does not name rightly


@every_worker
async def test_a_warm_machine_is_claimed_by_a_bind_that_can_be_repeated(worker):
    ref = await worker.start(binding=None)
    for _ in range(2):
        await worker.call("BindMachine", machine=ref, binding={"env": {"OWNER": "one"}})
        assert await worker.state(ref) == RUNNING


@every_worker
async def test_a_bind_finds_no_unknown_machine_and_no_later_epoch(worker, ref):
    for absent in (new_ref(), newer(ref)):
        with refused(Reason.NOT_RESIDENT):
            await worker.call("BindMachine", machine=absent, binding={})


@full_workers
async def test_a_change_finds_no_unknown_machine_and_no_later_epoch(worker, ref):
    for absent in (new_ref(), newer(ref)):
        await refuses_every_change(worker, absent, Reason.NOT_RESIDENT)


@every_worker
async def test_a_stale_epoch_cannot_start_bind_or_destroy(worker, ref):
    with refused(Reason.WRONG_STATE):
        await worker.start(older(ref))
    with refused(Reason.WRONG_STATE):
        await worker.call("BindMachine", machine=older(ref), binding={})
    with refused(Reason.WRONG_STATE):
        await worker.call("DestroyMachine", machine=older(ref))
    assert await worker.state(ref) == RUNNING


@full_workers
async def test_a_stale_epoch_cannot_change_a_machine(worker, ref):
    await refuses_every_change(worker, older(ref), Reason.WRONG_STATE)
    assert await worker.state(ref) == RUNNING


@full_workers
async def test_an_unknown_machine_has_no_usage(worker):
    assert not (await worker.call("ReadUsage", machine=new_ref())).samples


# Pausing


@full_workers
async def test_a_pause_and_an_unpause_can_each_be_repeated(worker, ref):
    for method, state in [("PauseMachine", PAUSED)] * 2 + [("UnpauseMachine", RUNNING)] * 2:
        await worker.call(method, machine=ref)
        assert await worker.state(ref) == state


@full_workers
async def test_an_idle_timer_does_not_stop_a_machine_that_was_lately_used(worker, ref):
    with refused(Reason.WRONG_STATE):
        await worker.call("PauseMachine", machine=ref, min_idle_seconds=A_DAY)
    with refused(Reason.WRONG_STATE):
        await worker.snapshot(ref, leave_paused=True, min_idle_seconds=A_DAY)
    assert await worker.state(ref) == RUNNING


# Snapshots


@full_workers
async def test_a_snapshot_leaves_a_running_machine_running(worker, ref):
    stored = await worker.call("SnapshotMachine", machine=ref, snapshot_id=new_id())
    assert stored.stored_bytes > 0 and await worker.state(ref) == RUNNING


@full_workers
async def test_a_snapshot_leaves_a_paused_machine_paused(worker, ref):
    await worker.call("PauseMachine", machine=ref)
    await worker.snapshot(ref)
    assert await worker.state(ref) == PAUSED


@full_workers
async def test_a_suspend_holds_the_machine_and_a_resume_has_its_memory(worker, guests, ref):
    guests.write(ref, "kept")
    snapshot_id = await worker.snapshot(ref, leave_paused=True)
    assert await worker.state(ref) == PAUSED
    await worker.call("DestroyMachine", machine=ref)
    await worker.start(newer(ref), snapshot_id=snapshot_id)
    assert (await worker.state(newer(ref)), guests.read(ref)) == (RUNNING, "kept")


@full_workers
async def test_a_repeated_snapshot_keeps_what_the_first_stored(worker, guests, ref):
    guests.write(ref, "first")
    snapshot_id = await worker.snapshot(ref)
    guests.write(ref, "second")
    await worker.snapshot(ref, snapshot_id=snapshot_id, leave_paused=True)
    assert await worker.state(ref) == PAUSED
    assert guests.read(await worker.start(snapshot_id=snapshot_id)) == "first"


@full_workers
async def test_an_object_that_is_deleted_twice_is_missing_for_a_start(worker):
    await worker.call("FormatVolume", revision_id=(deleted := new_id()), size_mib=16)
    for _ in range(2):
        await worker.call("DeleteObjects", object_ids=[deleted])
    for source in ({"snapshot_id": deleted}, {"volumes": mounting(deleted)}):
        with refused(Reason.SNAPSHOT_CORRUPT):
            await worker.start(**source)


# Volumes


@full_workers
async def test_a_repeated_save_stores_the_volume_as_it_is_now(worker, guests, writer):
    revisions = {VOLUME: new_id()}
    await worker.call("SaveVolumes", machine=writer, volume_revisions=revisions)
    guests.write(writer, "second", VOLUME)
    saved = await worker.call(
        "SaveVolumes", machine=writer, volume_revisions=revisions, leave_paused=True
    )
    assert not saved.unflushed and await worker.state(writer) == PAUSED
    assert guests.read(await worker.start(volumes=mounting(revisions[VOLUME])), VOLUME) == "second"


@full_workers
async def test_a_resumed_snapshot_keeps_its_own_volume(worker, guests, writer):
    await worker.call("FormatVolume", revision_id=(empty := new_id()), size_mib=16)
    copy = await worker.start(snapshot_id=await worker.snapshot(writer), volumes=mounting(empty))
    assert guests.read(copy, VOLUME) == "first"


@full_workers
async def test_a_destroy_stores_volumes_and_a_repeat_says_so(worker, guests, writer):
    revisions = {VOLUME: new_id()}
    for _ in range(2):
        destroyed = await worker.call("DestroyMachine", machine=writer, volume_revisions=revisions)
        assert destroyed.volumes_stored and not destroyed.unflushed
    assert guests.read(await worker.start(volumes=mounting(revisions[VOLUME])), VOLUME) == "first"


@full_workers
async def test_a_machine_whose_volumes_cannot_be_stored_is_not_destroyed(worker, ref):
    with refused(Reason.INVALID_ARGUMENT):
        await worker.call("DestroyMachine", machine=ref, volume_revisions={VOLUME: new_id()})
    assert await worker.state(ref) == RUNNING


# Destroying


@every_worker
async def test_a_destroy_can_be_repeated(worker, ref):
    for _ in range(2):
        assert (await worker.call("DestroyMachine", machine=ref)).volumes_stored
        assert not await worker.listed(ref)


@every_worker
async def test_a_destroy_with_a_later_epoch_removes_the_machine(worker, ref):
    await worker.call("DestroyMachine", machine=newer(ref))
    assert not await worker.listed(ref)


@every_worker
async def test_the_volumes_of_an_unknown_machine_are_not_stored(worker):
    revisions = {VOLUME: new_id()}
    destroyed = await worker.call("DestroyMachine", machine=new_ref(), volume_revisions=revisions)
    assert not destroyed.volumes_stored


# Lost machines


@full_workers
async def test_a_lost_machine_is_listed_with_a_reason_until_it_is_destroyed(worker, lost):
    (status,) = await worker.listed(lost)
    assert status.state == LOST and status.lost_reason
    await worker.call("DestroyMachine", machine=lost)
    assert not await worker.listed(lost)


@full_workers
async def test_a_lost_machine_refuses_the_calls_that_need_its_vm(worker, lost):
    calls = CHANGES | {"StartMachine": {"template": "base"}, "BindMachine": {"binding": {}}}
    for method in calls.keys() - {"SaveVolumes"}:
        with refused(Reason.SANDBOX_LOST):
            await worker.call(method, machine=lost, **calls[method])


@full_workers
async def test_a_lost_machine_is_salvaged_under_a_later_epoch_but_without_memory(worker, lost):
    snapshot_id = await worker.snapshot(newer(lost), salvage=True, leave_paused=True)
    assert await worker.state(lost) == LOST
    with refused(Reason.SNAPSHOT_INCOMPATIBLE):
        await worker.start(snapshot_id=snapshot_id)


@full_workers
async def test_the_volumes_of_a_lost_machine_are_stored_unflushed(worker, guests, writer):
    await guests.crash(writer)
    for method in ("SaveVolumes", "DestroyMachine"):
        stored = await worker.call(method, machine=writer, volume_revisions={VOLUME: new_id()})
        assert stored.unflushed
