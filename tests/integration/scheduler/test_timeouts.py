from caisson_lib.errors import Reason
from tests.integration.scheduler.cluster import eventually, refused


async def test_a_timeout_suspends_and_retention_then_deletes(cluster, scheduler, worker):
    timers = {"timeout_seconds": 1, "on_timeout": "TIMEOUT_ACTION_SUSPEND", "manual_wake": True}
    box = await scheduler.create(timers=timers)
    await eventually(lambda: not worker.machines)
    with refused(Reason.WRONG_STATE, "not to wake"):
        await scheduler.call("LocateSandbox", sandbox_id=box.id)
    assert not (await scheduler.call("GetSandbox", sandbox_id=box.id)).sandbox.HasField("deadline")
    await scheduler.call("UpdateSandbox", sandbox_id=box.id, timers={"retention_seconds": 1})
    await cluster.is_empty()
    ended = (await scheduler.call("GetSandbox", sandbox_id=box.id)).sandbox
    assert "retention" in ended.state_reason
