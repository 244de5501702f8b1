"""Rolling checkpoints, and coming back from them."""

import asyncio
import re

import pytest

from caisson_lib.base.errors import Reason
from caisson_scheduler.controllers import checkpoints as controller
from tests.scheduler.cluster import eventually, refused
from tests.scheduler.stand_ins import LOST, PAUSED

WRITE = [{"volume": "work", "path": "/data"}]
QUICK = {"reconcile_seconds": 0.03}


class Rig:
    """Moves time on in the database, so that no test waits for an interval."""

    def __init__(self, cluster, scheduler):
        self.cluster, self.scheduler, self.worker = cluster, scheduler, cluster.worker

    def vm(self, box):
        (vm,) = [w.machines[box.id] for w in self.cluster.workers if box.id in w.machines]
        return vm

    async def make_due(self, box):
        await self.cluster.sql(
            """WITH c AS (UPDATE checkpoints SET due_time = now() WHERE sandbox_id = $1)
            UPDATE sandboxes SET create_time = create_time - interval '1 h' WHERE id = $1""",
            box.id,
        )

    async def time(self, box):
        return (await self.scheduler.do("Get", box)).checkpoint_time.ToNanoseconds()

    async def checkpoint(self, box, contents=None):
        before = await self.time(box)
        self.vm(box).contents = self.vm(box).contents if contents is None else contents
        await self.make_due(box)

        async def taken():
            return await self.time(box) > before

        await eventually(taken)

    async def saved(self, contents="saved", **fields):
        box = await self.scheduler.create(**fields)
        await self.checkpoint(box, contents)
        return box

    async def event(self, box, kind, count=1):
        async def found():
            events = await self.scheduler.events(sandbox_id=box.id)
            return [event for event in events if event.kind == kind][count - 1 :]

        return (await eventually(found))[0]

    async def crash(self, box, until="recovered"):
        count = (await self.scheduler.kinds(box)).count(until) + 1
        self.vm(box).state = LOST
        return await self.event(box, until, count)

    async def rounds(self, count=3):
        """Waits while the background loops go round."""
        listings = self.worker.calls.count("ListMachines") + count
        await eventually(lambda: self.worker.calls.count("ListMachines") >= listings)

    async def while_checkpointing(self, box):
        gate = self.worker.gate("SnapshotMachine")
        await self.make_due(box)
        await gate.reached.wait()
        return gate

    async def attempts_end(self):
        async def ended():
            return not await self.cluster.sql("SELECT FROM checkpoint_attempts")

        await eventually(ended)


@pytest.fixture
async def scheduler(cluster):
    return await cluster.scheduler(**QUICK)


@pytest.fixture
def rig(cluster, scheduler):
    return Rig(cluster, scheduler)


async def test_only_a_sandbox_older_than_its_interval_is_checkpointed(rig, scheduler, worker):
    young = await scheduler.create()
    off = await scheduler.create(timers={"checkpoint_seconds": 0})
    await rig.make_due(off)
    old = await rig.saved()
    await rig.rounds()
    assert (young.timers.checkpoint_seconds, worker.calls.count("SnapshotMachine")) == (600, 1)
    assert await scheduler.kinds(old) == ["created"]
    assert (await scheduler.do("Get", old)).update_time == old.update_time

    # With no checkpoint, a snapshot is not one either.
    await scheduler.snapshot(young)
    assert (await rig.crash(young, "lost")).detail == "the guest crashed"
    forks = [await scheduler.fork(off, timers=t) for t in ({}, {"checkpoint_seconds": 7})]
    assert [fork.timers.checkpoint_seconds for (fork,) in forks] == [0, 7]


async def test_one_is_kept_until_they_are_off_and_nothing_unchanged_is_stored(rig, scheduler):
    objects, box = rig.worker.objects, await rig.saved("one")
    first = set(objects)
    await rig.checkpoint(box)
    assert set(objects) == first
    rig.vm(box).contents = "two"
    await scheduler.do("Pause", box)
    await rig.checkpoint(box)
    await eventually(lambda: list(objects.values()) == [("two", {})])
    assert rig.vm(box).state == PAUSED

    box = await scheduler.do("Update", box, timers={"checkpoint_seconds": 0})
    assert not box.HasField("checkpoint_time")
    await eventually(lambda: not objects)


async def test_a_save_that_is_not_the_checkpoint_does_not_pass_for_it(rig, scheduler):
    box = await rig.saved("one")
    rig.vm(box).contents = "two"
    await scheduler.snapshot(box, disks_only=True, temporary=True)
    await rig.checkpoint(box)
    await rig.crash(box)
    assert rig.vm(box).contents == "two"

    # Nor does one whose scheduler died before it could record it.
    rig.vm(box).contents, before = "three", await rig.time(box)
    await rig.while_checkpointing(box)
    await scheduler.restart(**QUICK)
    await rig.attempts_end()
    assert await rig.time(box) > before
    await rig.crash(box)
    assert rig.vm(box).contents == "three"
    await scheduler.do("Delete", box)
    await rig.cluster.is_empty()


async def test_no_call_waits_for_a_checkpoint_and_a_late_one_undoes_none(rig, scheduler):
    box = await rig.saved("one")
    old = await scheduler.snapshot(box)
    rig.vm(box).contents = "two"
    gate = await rig.while_checkpointing(box)
    await scheduler.call("LocateSandbox", sandbox_id=box.id)
    for verb in ("Update", "Pause", "Resume"):
        await scheduler.do(verb, box)
    rig.vm(box).contents = "three"
    (fork,) = await scheduler.fork(box)
    gate.open()
    await rig.attempts_end()
    await rig.crash(box)
    assert rig.vm(box).contents == "three"

    gate = await rig.while_checkpointing(box)
    await scheduler.do("Suspend", box)
    await scheduler.do("Rollback", box, snapshot=old.id)
    gate.open()
    await rig.crash(box)
    assert rig.vm(box).contents == "one"

    gate = await rig.while_checkpointing(box)
    for each in (box, fork):
        await scheduler.do("Delete", each)
    gate.open()
    await scheduler.call("DeleteSnapshot", snapshot=old.id)
    await rig.cluster.is_empty()


async def test_a_worker_takes_few_at_once_and_an_older_one_takes_none(rig, scheduler, worker):
    boxes = [await scheduler.create() for _ in range(3)]
    gates = [worker.gate("SnapshotMachine") for _ in boxes]
    worker.encrypts = False
    await scheduler.heartbeat()
    await rig.rounds()
    for box in boxes:
        await rig.make_due(box)
    await rig.rounds()
    assert "SnapshotMachine" not in worker.calls

    worker.encrypts = True
    await scheduler.heartbeat()
    await gates[1].reached.wait()
    await rig.rounds()
    assert worker.calls.count("SnapshotMachine") == 2
    gates[0].open()
    await gates[2].reached.wait()


async def test_a_tenant_whose_checkpoints_are_slow_leaves_a_slot_to_another(rig, scheduler, worker):
    slow = [await scheduler.create(scope=f"slow/{n}") for n in range(3)]
    others = [await scheduler.create(scope="other") for _ in range(2)]
    gates = [worker.gate("SnapshotMachine") for _ in range(5)]
    for boxes in (slow, others):
        for box in boxes:
            await rig.make_due(box)
        await gates[1].reached.wait()
        await rig.rounds()
    for gate in gates[1:3]:
        gate.open()
    await gates[3].reached.wait()
    assert all(rig.vm(box).saved for box in others)


async def test_a_store_that_is_away_is_left_alone_and_makes_one_event(cluster, worker, monkeypatch):
    monkeypatch.setattr(controller, "_STORE_BACKOFF_SECONDS", 0.3)
    rig = Rig(cluster, await cluster.scheduler(**QUICK))
    box = await rig.saved()
    for _ in range(2):
        worker.fail("SnapshotMachine", Reason.STORE_UNAVAILABLE)
    await rig.make_due(box)
    await rig.event(box, "checkpoint_failed")
    await rig.make_due(box)

    async def waits_longer():
        query = "SELECT FROM checkpoints WHERE due_time > now() + interval '6 s' AND failures = 2"
        return await cluster.sql(query)

    await eventually(waits_longer)
    await rig.checkpoint(box, "later")
    assert await rig.scheduler.kinds(box) == ["created", "checkpoint_failed"]
    await eventually(lambda: list(worker.objects.values()) == [("later", {})])


async def test_a_hung_guest_keeps_the_checkpoint_that_it_had(rig, scheduler, worker):
    box = await rig.saved()
    rig.vm(box).contents, rig.vm(box).hung = "hung", True
    await rig.make_due(box)
    assert "did not answer" in (await rig.event(box, "checkpoint_failed")).detail
    await eventually(lambda: list(worker.objects.values()) == [("saved", {})])
    await scheduler.snapshot(box)
    await rig.crash(box)
    assert rig.vm(box).contents == "saved"


async def test_a_lost_sandbox_comes_back_and_its_newer_disks_are_kept(rig, scheduler, cluster):
    box = await rig.saved(secrets=["KEY"], timers={"timeout_seconds": 9000})
    await cluster.sql("UPDATE checkpoints SET time = now() - interval '90 s'")
    await cluster.sql("UPDATE accounts SET max_storage_mib = storage_mib")
    binding, rig.vm(box).contents = rig.vm(box).binding, "newer"
    event = await rig.crash(box)
    assert re.search(r"up to 9\d s of work was lost", event.detail)
    assert (rig.vm(box).contents, rig.vm(box).binding) == ("saved", binding)
    back = await scheduler.do("Get", box)
    assert (back.deadline, back.last_snapshot_id, back.recovering) == (box.deadline, "", False)

    (salvage,) = (await scheduler.call("ListSnapshots")).snapshots
    assert salvage.id in event.detail and salvage.salvaged and salvage.HasField("end_time")
    await scheduler.do("Rollback", box, snapshot=salvage.id)
    assert rig.vm(box).contents == "newer"
    await scheduler.do("Delete", box)
    await cluster.is_empty()


@pytest.mark.parametrize("call", ["SnapshotMachine", "StartMachine"])
async def test_another_scheduler_finishes_a_recovery(rig, scheduler, worker, call):
    box = await rig.saved()
    gate, rig.vm(box).contents, rig.vm(box).state = worker.gate(call), "newer", LOST
    await gate.reached.wait()
    await scheduler.restart(**QUICK)
    await rig.event(box, "recovered")
    assert rig.vm(box).contents == "saved"
    assert len({start.machine.epoch for start in worker.starts}) == 2
    assert sorted(contents for contents, _ in worker.objects.values()) == ["newer", "saved"]


async def test_it_comes_back_from_a_later_suspend_and_paused_if_it_was(rig, scheduler):
    box = await rig.saved()
    rig.vm(box).contents = "suspended"
    for verb in ("Suspend", "Resume", "Pause"):
        await scheduler.do(verb, box)
    await rig.crash(box)
    assert (rig.vm(box).contents, rig.vm(box).state) == ("suspended", PAUSED)
    assert await scheduler.state(box) == "paused"


async def test_it_comes_back_elsewhere_when_its_worker_is_lost(cluster, worker):
    two = await cluster.add_worker("two")
    two.problem = "It is not ready."
    rig = Rig(cluster, await cluster.scheduler(**QUICK))
    box = await rig.saved()
    two.problem = ""
    await rig.scheduler.heartbeat()
    await cluster.sql(
        """UPDATE workers SET condemned = true, lost_time = now(), online_until = now()
        WHERE id = 'one'"""
    )
    assert "out of reach" in (await rig.event(box, "recovered")).detail
    assert two.machines[box.id].contents == "saved"


async def test_a_crash_loop_ends_and_a_rollback_starts_afresh(rig, scheduler):
    box = await rig.saved()
    for _ in range(3):
        await rig.crash(box)
    assert "after 4 losses in a row" in (await rig.crash(box, "lost")).detail
    await rig.rounds()
    with refused(Reason.SANDBOX_LOST):
        await scheduler.call("LocateSandbox", sandbox_id=box.id)

    await scheduler.do("Rollback", box)
    await rig.crash(box)
    assert rig.vm(box).contents == "saved"
    assert len((await scheduler.call("ListSnapshots")).snapshots) == 3


async def test_one_that_powered_off_stays_lost_and_a_cold_resume_drops_its_checkpoint(rig):
    box = await rig.saved()
    rig.vm(box).contents, rig.vm(box).lost_reason = "newer", "its guest powered off"
    assert "meant to stop" in (await rig.crash(box, "lost")).detail
    await rig.rounds()
    await rig.scheduler.do("Resume", box, cold=True)
    await eventually(lambda: list(rig.worker.objects.values()) == [("newer", {})])


async def test_disks_that_cannot_be_kept_are_not_replaced(rig, scheduler, worker):
    box = await rig.saved()
    rig.vm(box).contents = "newer"
    for _ in range(3):
        worker.fail("SnapshotMachine", Reason.INTERNAL)
    await rig.crash(box, "recover_delayed")

    async def gave_up():
        await rig.make_due(box)
        return not (await scheduler.do("Get", box)).recovering

    await eventually(gave_up)
    assert await scheduler.kinds(box) == ["created", "lost", "recover_delayed", "recover_failed"]
    reason = (await scheduler.do("Get", box)).state_reason
    assert reason == "the guest crashed. Its recovery failed: SnapshotMachine was refused."
    await scheduler.do("Resume", box, cold=True)
    assert rig.vm(box).contents == "newer"


async def test_waits_use_up_none_of_a_recoverys_tries_and_each_loss_has_three(rig, worker):
    async def is_back():
        await rig.cluster.sql("UPDATE checkpoints SET due_time = now() WHERE recovering")
        assert "recover_failed" not in await rig.scheduler.kinds(box)
        return await rig.scheduler.state(box) == "running" and rig.vm(box).state != LOST

    box = await rig.saved()
    for _ in range(2):
        for reason in (
            Reason.STORE_UNAVAILABLE,
            Reason.DISK_FULL,
            Reason.INTERNAL,
            Reason.INTERNAL,
        ):
            worker.fail("SnapshotMachine", reason)
        rig.vm(box).state = LOST
        await eventually(is_back)


async def test_a_recovery_waits_for_room_and_a_call_hurries_it(rig, scheduler, worker):
    box = await rig.saved()
    worker.capacity.sandboxes = 0
    await scheduler.heartbeat()
    assert "no room" in (await rig.crash(box, "recover_delayed")).detail
    assert (await scheduler.do("Get", box)).recovering
    worker.capacity.sandboxes = 1
    await scheduler.heartbeat()
    await asyncio.gather(*(scheduler.call("LocateSandbox", sandbox_id=box.id) for _ in range(3)))
    assert await scheduler.kinds(box) == ["created", "lost", "recover_delayed", "recovered"]


async def test_a_volume_goes_back_with_its_writer_but_never_past_a_save(rig, scheduler, worker):
    async def volume():
        found = (await scheduler.call("GetVolume", name="work")).volume
        return worker.objects[found.revision], found.rewinds

    await scheduler.call("CreateVolume", name="work")
    box = await scheduler.create(volumes=WRITE)
    rig.vm(box).volumes["/data"] = "checkpointed"
    await rig.checkpoint(box)
    rig.vm(box).volumes["/data"] = "unsaved"
    await rig.crash(box)
    assert (rig.vm(box).volumes["/data"], await volume()) == ("checkpointed", ("", 1))
    assert not worker.starts[-1].cold

    rig.vm(box).volumes["/data"] = "published"
    await scheduler.call("SaveVolume", name="work")
    assert await rig.cluster.sql("SELECT FROM checkpoints WHERE due_time < now() + interval '11 s'")
    for _ in range(2):
        assert "'work' is as last saved" in (await rig.crash(box)).detail
        assert (rig.vm(box).volumes["/data"], worker.starts[-1].cold) == ("published", True)


async def test_a_sandbox_says_that_it_waits_for_the_store(rig, scheduler):
    box = await scheduler.create(timers={"idle_pause_seconds": 600})
    rig.vm(box).waits_for_store, rig.vm(box).idle_seconds = "the bucket is away", 900
    assert "the bucket is away" in (await rig.event(box, "store_wait_began")).detail
    await rig.cluster.sql("UPDATE sandboxes SET wake_time = now() - interval '1 h'")
    await rig.make_due(box)
    await rig.rounds()
    box = await scheduler.do("Get", box)
    assert box.waits_for_store and box.state_reason.endswith("the bucket is away")
    assert "SnapshotMachine" not in rig.worker.calls

    # The wait was not idle time either.
    rig.vm(box).waits_for_store = ""
    await rig.event(box, "store_wait_ended")
    await rig.rounds()
    box = await scheduler.do("Get", box)
    assert (box.waits_for_store, box.state_reason) == (False, "")
    assert await scheduler.kinds(box) == ["created", "store_wait_began", "store_wait_ended"]


async def test_a_snapshot_expires(cluster, scheduler, worker):
    box = await scheduler.create()
    brief, lasting = (
        await scheduler.snapshot(box, lifetime_seconds=60),
        await scheduler.snapshot(box),
    )
    assert brief.end_time.seconds - brief.create_time.seconds == 60
    await cluster.sql("UPDATE snapshots SET end_time = end_time - interval '60 s'")
    await eventually(lambda: len(worker.objects) == 1)
    assert list((await scheduler.call("ListSnapshots")).snapshots) == [lasting]
