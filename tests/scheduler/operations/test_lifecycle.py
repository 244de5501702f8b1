import asyncio

from caisson_lib.base.errors import CaissonError, Reason
from tests.scheduler.cluster import eventually, refused
from tests.scheduler.stand_ins import LOST, PAUSED, RUNNING, Machine

POLICY = {"allow": [{"host": "example.com"}]}


async def test_a_grant_follows_the_sandbox_to_and_from_its_worker(
    cluster, scheduler, worker, vault
):
    box = await scheduler.create(policy=POLICY, secrets=["TOKEN"])
    binding = worker.machines[box.id].binding
    assert (await scheduler.do("Suspend", box)).worker_id == vault.grants[box.id].worker_id == ""
    assert not worker.machines
    await scheduler.call("LocateSandbox", sandbox_id=box.id)
    assert vault.grants[box.id].worker_id == "one"
    assert worker.machines[box.id].binding == binding
    await scheduler.do("Delete", box)
    assert await scheduler.kinds(box) == ["created", "suspended", "resumed", "deleted"]
    await cluster.is_empty()


async def test_only_the_latest_suspension_is_kept(scheduler, worker):
    box = await scheduler.create()
    for contents in "abc":
        worker.machines[box.id].contents = contents
        await scheduler.do("Suspend", box)
        await scheduler.do("Resume", box)
    await eventually(lambda: list(worker.objects.values()) == [("c", {})])


async def test_a_failed_suspend_leaves_it_running(cluster, scheduler, worker):
    box = await scheduler.create()
    worker.fail("SnapshotMachine", Reason.DISK_FULL)
    with refused(Reason.DISK_FULL):
        await scheduler.do("Suspend", box, idempotency_key="k")
    assert (await scheduler.state(box), worker.machines[box.id].state) == ("running", RUNNING)
    await scheduler.do("Suspend", box, idempotency_key="k")
    assert await scheduler.kinds(box) == ["created", "suspend_failed", "suspended"]


async def test_a_refused_resume_or_rollback_changes_nothing(scheduler, worker, vault):
    box = await scheduler.create(policy=POLICY)
    await scheduler.snapshot(box)
    machine = worker.machines[box.id]
    machine.contents = "later"
    worker.fail("StartMachine", Reason.SNAPSHOT_CORRUPT)
    with refused(Reason.SNAPSHOT_CORRUPT):
        await scheduler.do("Rollback", box)
    assert worker.machines[box.id] is machine
    await scheduler.do("Suspend", box)
    worker.fail("StartMachine", Reason.SNAPSHOT_INCOMPATIBLE)
    with refused(Reason.SNAPSHOT_INCOMPATIBLE):
        await scheduler.do("Resume", box)
    assert (await scheduler.do("Get", box)).worker_id == vault.grants[box.id].worker_id == ""
    await scheduler.do("Resume", box, cold=True)
    assert worker.machines[box.id].contents == "later"


async def test_a_repeated_key_does_not_act_again(scheduler, worker):
    box = await scheduler.create()
    await scheduler.do("Resume", box, idempotency_key="resume")
    snapshot = await scheduler.snapshot(box, name="a", idempotency_key="snapshot")
    forks = await scheduler.fork(box, count=2, idempotency_key="fork")
    await scheduler.do("Rollback", box, idempotency_key="rollback")
    worker.machines[box.id].contents = "later"
    await scheduler.do("Pause", box)
    assert await scheduler.snapshot(box, name="a", idempotency_key="snapshot") == snapshot
    assert await scheduler.fork(box, count=2, idempotency_key="fork") == forks
    await scheduler.do("Rollback", box, idempotency_key="rollback")
    await scheduler.do("Resume", box, idempotency_key="resume")
    assert (worker.machines[box.id].contents, await scheduler.state(box)) == ("later", "paused")


async def test_a_policy_changes_live_or_not_at_all(scheduler, worker, vault):
    box = await scheduler.create(timers={"idle_pause_seconds": 500})
    box = await scheduler.do("Update", box, policy=POLICY, timers={"idle_suspend_seconds": 0})
    assert (box.timers.idle_pause_seconds, box.timers.idle_suspend_seconds) == (500, 0)
    assert worker.machines[box.id].binding.grant.policy == box.policy == vault.grants[box.id].policy
    assert box.policy.allow[0].host == "example.com"
    worker.fail("BindMachine", Reason.INTERNAL)
    with refused(Reason.INTERNAL):
        await scheduler.do("Update", box, policy={"allow": [{"host": "*"}]})
    assert (await scheduler.do("Get", box)).policy == vault.grants[box.id].policy == box.policy
    await scheduler.do("Update", box, policy={})
    assert not worker.machines[box.id].binding.grant.policy.allow


async def test_a_snapshot_as_a_template_brings_no_policy(cluster, scheduler, worker):
    box = await scheduler.create(policy=POLICY, secrets=["TOKEN"], env={"A": "1", "B": "1"})
    worker.machines[box.id].contents = "state"
    snapshot = await scheduler.snapshot(box, name="ready")
    assert snapshot.stored_bytes == 1234
    for name in ("ready", "base"):
        with refused(Reason.ALREADY_EXISTS):
            await scheduler.snapshot(box, name=name)
    with refused(Reason.TEMPLATE_NOT_FOUND):
        await scheduler.create(template=snapshot.id, caller="other")
    with refused(Reason.INVALID_ARGUMENT, "needs a reboot"):
        await scheduler.create(template="ready", shape={"cpus": 2})
    copy = await scheduler.create(template="ready", env={"B": "2"})
    machine = worker.machines[copy.id]
    assert (machine.contents, machine.binding.env) == ("state", {"A": "1", "B": "2"})
    assert not (machine.binding.grant.placeholders or copy.policy.allow or copy.secrets)
    await scheduler.call("DeleteSnapshot", snapshot="ready")
    for sandbox in (box, copy):
        await scheduler.do("Delete", sandbox)
    await cluster.is_empty()


async def test_forks_have_grants_of_their_own_with_the_parents_policy(scheduler, worker, vault):
    worker.capacity.memory_mib = 100 * 512
    await scheduler.heartbeat()
    box = await scheduler.create(policy=POLICY, secrets=["TOKEN"])
    worker.machines[box.id].contents = "state"
    await scheduler.do("Suspend", box)
    forks = await scheduler.fork(box, count=100)
    assert len({fork.id for fork in forks}) == len(worker.machines) == 100
    for fork in forks:
        assert (fork.parent_id, fork.policy, fork.secrets) == (box.id, box.policy, ["TOKEN"])
        assert vault.grants[fork.id].inherited_placeholders == {"TOKEN": f"TOKEN-of-{box.id}"}
        assert worker.machines[fork.id].contents == "state"
    assert await scheduler.state(box) == "suspended"


async def test_all_forks_start_or_none(cluster, scheduler, worker):
    box = await scheduler.create(policy=POLICY)
    other = await scheduler.create()
    with refused(Reason.NO_CAPACITY, "only for 14"):
        await scheduler.fork(box, count=15)
    await scheduler.do("Delete", other)
    worker.fail("StartMachine", Reason.DISK_FULL, after=9)
    with refused(Reason.DISK_FULL):
        await scheduler.fork(box, count=15)
    assert await scheduler.listed() == list(worker.machines) == list(cluster.vault.grants)
    await scheduler.do("Delete", box)
    await cluster.is_empty()


async def test_a_lost_sandbox_says_why_and_has_ways_back(scheduler, worker):
    boxes = rolled, resumed, salvaged, bare = [await scheduler.create() for _ in range(4)]
    for box in boxes:
        worker.machines[box.id].contents = "old"
    await scheduler.snapshot(rolled)
    await scheduler.do("Suspend", resumed)
    await scheduler.do("Resume", resumed)
    for machine in worker.machines.values():
        machine.contents, machine.state = "new", LOST
    del worker.machines[bare.id]
    for box in boxes:
        await scheduler.reaches(box, "lost")
    assert (await scheduler.call("ListWorkers")).workers[0].used_memory_mib == 0
    with refused(Reason.SANDBOX_LOST, "the guest crashed"):
        await scheduler.call("LocateSandbox", sandbox_id=rolled.id)
    await scheduler.do("Rollback", rolled)
    await scheduler.do("Rollback", resumed)
    await scheduler.do("Resume", salvaged, cold=True)
    assert [worker.machines[box.id].contents for box in boxes[:3]] == ["old", "old", "new"]
    with refused(Reason.NOT_FOUND, "no snapshot"):
        await scheduler.do("Rollback", bare)
    with refused(Reason.SANDBOX_LOST, "no longer has its disk"):
        await scheduler.do("Resume", bare, cold=True)


async def test_a_call_that_finds_the_vm_gone_marks_it_lost(cluster, worker):
    scheduler = await cluster.scheduler(reconcile_seconds=3600)
    box = await scheduler.create()
    worker.machines.clear()
    with refused(Reason.SANDBOX_LOST, "no longer has its VM"):
        await scheduler.do("Pause", box)
    assert await scheduler.kinds(box) == ["created", "lost"]


async def test_orphans_are_destroyed_and_drift_is_undone(scheduler, worker):
    running, paused = await scheduler.create(), await scheduler.create()
    await scheduler.do("Pause", paused)
    worker.machines[running.id].state, worker.machines[paused.id].state = PAUSED, RUNNING
    worker.machines["stray"] = Machine(7, None)
    wanted = {running.id: RUNNING, paused.id: PAUSED}
    await eventually(lambda: {name: m.state for name, m in worker.machines.items()} == wanted)
    assert await scheduler.kinds(running) == ["created"]


async def test_a_stale_list_of_vms_harms_no_one(scheduler, worker):
    old = await scheduler.create()
    reconcile_worker = worker.gate("ListMachines")
    await reconcile_worker.reached.wait()
    new = await scheduler.create()
    await scheduler.do("Suspend", old)
    await scheduler.do("Resume", old)
    reconcile_worker.open()
    worker.calls.clear()
    await eventually(lambda: worker.calls.count("ListMachines") >= 2)
    assert set(worker.calls) == {"ListMachines"}
    assert [await scheduler.state(box) for box in (old, new)] == ["running"] * 2


async def test_a_silent_worker_gets_no_sandboxes_and_loses_none(scheduler, worker):
    box = await scheduler.create()
    await scheduler.restart(worker_timeout_seconds=0.01, patience_seconds=0)
    await asyncio.sleep(0.3)
    assert not (await scheduler.call("ListWorkers")).workers[0].online
    with refused(Reason.UNAVAILABLE, "online"):
        await scheduler.create()
    assert await scheduler.state(box) == "running"


async def test_timers_pause_suspend_and_delete(scheduler, worker):
    timers = {"idle_pause_seconds": 1, "idle_suspend_seconds": 2}
    busy, idle = await scheduler.create(timers=timers), await scheduler.create(timers=timers)
    brief = await scheduler.create(timers={"lifetime_seconds": 1})
    await scheduler.do("Suspend", brief)
    worker.machines[idle.id].idle_seconds = 1.5
    await scheduler.reaches(idle, "paused")
    worker.machines[idle.id].idle_seconds = 2
    await scheduler.reaches(idle, "suspended")
    await scheduler.reaches(brief, "deleted")
    assert (await scheduler.do("Get", idle)).state_reason == "it was idle for 2 s"
    assert await scheduler.kinds(busy) == ["created"]


async def test_use_just_after_a_timer_fell_due_calls_it_off(scheduler, worker):
    box = await scheduler.create(timers={"idle_pause_seconds": 1})
    await asyncio.sleep(1.3)
    worker.machines[box.id].idle_seconds = 1
    reconcile_worker = worker.gate("ListMachines")
    await reconcile_worker.reached.wait()
    worker.machines[box.id].idle_seconds = 0
    reconcile_worker.open()
    await eventually(lambda: "PauseMachine" in worker.calls)
    await scheduler.call("LocateSandbox", sandbox_id=box.id)
    assert await scheduler.kinds(box) == ["created"]


async def test_racing_calls_have_one_outcome(cluster, worker):
    one, two = await cluster.scheduler(), await cluster.scheduler()
    box = await one.create()
    await one.do("Suspend", box)
    await asyncio.gather(*(each.do("Resume", box) for each in [one, two] * 3))
    storing = worker.gate("SnapshotMachine")
    suspend = asyncio.create_task(one.do("Suspend", box))
    await storing.reached.wait()
    delete = asyncio.create_task(two.do("Delete", box))
    await asyncio.sleep(0.3)
    assert len(worker.objects) == 2, "an object that was being written has been collected"
    storing.open()
    await asyncio.gather(suspend, delete)
    assert await one.kinds(box) == ["created", "suspended", "resumed", "suspended", "deleted"]
    await cluster.is_empty()


async def test_two_snapshots_cannot_take_one_name(scheduler, worker):
    boxes = [await scheduler.create() for _ in range(2)]
    storing = worker.gate("SnapshotMachine")
    slow = asyncio.create_task(scheduler.snapshot(boxes[0], name="same"))
    await storing.reached.wait()
    await scheduler.snapshot(boxes[1], name="same")
    storing.open()
    with refused(Reason.ALREADY_EXISTS):
        await slow
    await eventually(lambda: len(worker.objects) == 1)


async def test_a_snapshot_deleted_while_in_use_is_kept_until_it_is_not(scheduler, worker):
    box = await scheduler.create()
    await scheduler.snapshot(box, name="a")
    starting = worker.gate("StartMachine")
    rollback = asyncio.create_task(scheduler.do("Rollback", box))
    await starting.reached.wait()
    await scheduler.call("DeleteSnapshot", snapshot="a")
    await asyncio.sleep(0.3)
    assert worker.objects
    starting.open()
    await rollback
    await scheduler.do("Delete", box)
    await eventually(lambda: not worker.objects)


async def test_quiesce_suspends_all_and_the_next_start_wakes_those_that_ran(cluster, worker):
    scheduler = await cluster.scheduler(pool_size=1)
    boxes = _, paused, suspended = [await scheduler.create() for _ in range(3)]
    await scheduler.do("Pause", paused)
    await scheduler.do("Suspend", suspended)
    await eventually(lambda: len(worker.machines) == 3)
    assert not (await scheduler.call("Quiesce")).failures
    assert not worker.machines
    for call in (scheduler.create(), scheduler.call("LocateSandbox", sandbox_id=paused.id)):
        with refused(Reason.UNAVAILABLE, "stopping"):
            await call
    await scheduler.restart()
    await scheduler.reaches(boxes[0], "running")
    assert list(worker.machines) == [boxes[0].id]


async def test_what_quiesce_and_the_next_start_cannot_do_is_told(scheduler, worker):
    box = await scheduler.create()
    worker.fail("SnapshotMachine", Reason.DISK_FULL)
    assert (await scheduler.call("Quiesce")).failures == {box.id: "SnapshotMachine was refused."}
    assert not (await scheduler.call("Quiesce")).failures
    worker.fail("StartMachine", Reason.SNAPSHOT_INCOMPATIBLE)
    await scheduler.restart()

    async def explained():
        return "could not be resumed" in (await scheduler.do("Get", box)).state_reason

    await eventually(explained)
    assert await scheduler.state(box) == "suspended"


async def test_a_burst_of_mixed_calls_leaves_records_and_vms_agreeing(cluster, worker):
    both = [await cluster.scheduler(), await cluster.scheduler()]
    boxes = [await both[0].create(policy=POLICY) for _ in range(3)]
    verbs = ["Suspend", "Resume", "Pause", "Rollback", "Fork", "Resume", "Suspend"]
    for box in boxes:
        await both[0].snapshot(box)
    calls = [
        both[number % 2].call(f"{verb}Sandbox", sandbox_id=box.id)
        for number, verb in enumerate(verbs * 2)
        for box in boxes
    ]
    for result in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(result, Exception):
            assert isinstance(result, CaissonError) and result.reason == Reason.WRONG_STATE
    for box in (await both[0].call("ListSandboxes")).sandboxes:
        expected = {"running": RUNNING, "paused": PAUSED, "suspended": None}
        machine = worker.machines.get(box.id)
        assert (machine and machine.state) == expected[await both[0].state(box)]
        await both[1].do("Delete", box)
    for snapshot in (await both[0].call("ListSnapshots")).snapshots:
        await both[0].call("DeleteSnapshot", snapshot=snapshot.id)
    await cluster.is_empty()
