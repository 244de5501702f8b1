import time

import pytest

from caisson_lib.base.errors import Reason
from tests.scheduler.cluster import refused

HOUR = 3600


async def grows_older(cluster, seconds):
    await cluster.sql(
        """UPDATE sandboxes SET create_time = create_time - span, wake_time = wake_time - span,
            lifetime_start = lifetime_start - span FROM make_interval(secs => $1) AS span""",
        seconds,
    )


def left(box):
    return pytest.approx(box.end_time.seconds - time.time(), abs=60)


async def bind(scheduler, scope, **seconds):
    quota = {f"{name}_lifetime_seconds": value for name, value in seconds.items()}
    await scheduler.call("SetQuota", scope=scope, quota=quota)


async def test_timers_that_are_set_later_count_from_then(cluster, scheduler, worker):
    box, control = await scheduler.create(), await scheduler.create()
    await grows_older(cluster, 5 * HOUR)
    worker.machines[box.id].idle_seconds = 5 * HOUR
    names = ("lifetime", "timeout", "retention", "idle_pause", "idle_suspend")
    await scheduler.do("Update", box, timers={f"{name}_seconds": HOUR for name in names})
    worker.machines[control.id].idle_seconds = 7 * HOUR
    await cluster.sql("UPDATE sandboxes SET wake_time = 'epoch' WHERE id = $1", control.id)
    await scheduler.reaches(control, "suspended")
    assert await scheduler.state(box) == "running"

    await grows_older(cluster, HOUR / 2)
    assert left(await scheduler.do("Update", box, timers={"idle_pause_seconds": 0})) == HOUR / 2
    assert left((await scheduler.fork(box))[0]) == HOUR
    await scheduler.do("Update", box, timers={"lifetime_seconds": 1})
    await scheduler.reaches(box, "deleted")
    assert "lifetime" in (await scheduler.do("Get", box)).state_reason


async def test_a_scopes_lifetimes_bind_creates_below_it(scheduler):
    async def lifetime(scope, **timers):
        box = await scheduler.create(scope=scope, timers=timers, shape={"memory_mib": 128})
        return box.timers.lifetime_seconds

    await bind(scheduler, "acme", default=HOUR, max=4 * HOUR)
    await bind(scheduler, "acme/ci", default=600, max=9 * HOUR)
    assert [await lifetime(scope) for scope in ("acme/a", "acme/ci/b", "acme-b")] == [HOUR, 600, 0]
    assert await lifetime("acme", lifetime_seconds=4 * HOUR) == 4 * HOUR
    assert await lifetime("acme", timeout_seconds=2 * HOUR) == 4 * HOUR
    for timer, seconds in (("lifetime", 0), ("lifetime", 5 * HOUR), ("timeout", 5 * HOUR)):
        with refused(Reason.INVALID_ARGUMENT, f"scope acme last at most 14400 s.*a {timer}"):
            await lifetime("acme/ci", **{f"{timer}_seconds": seconds})

    usage = (await scheduler.call("GetUsage", scope="acme/ci/b")).usage.effective_quota
    assert (usage.default_lifetime_seconds, usage.max_lifetime_seconds) == (600, 4 * HOUR)
    with refused(Reason.PERMISSION_DENIED):
        await scheduler.call("SetQuota", caller="acme", scope="acme", clear=True)
    await scheduler.call("SetQuota", scope="acme", clear=True)
    assert await lifetime("acme") == 0


async def test_the_longest_lifetime_binds_forks_and_updates(cluster, scheduler):
    old = await scheduler.create(scope="acme")
    await grows_older(cluster, 9 * HOUR)
    await bind(scheduler, "acme", max=4 * HOUR)
    (fork,) = await scheduler.fork(old)
    assert left(fork) == 4 * HOUR
    with refused(Reason.INVALID_ARGUMENT, "at most"):
        await scheduler.fork(old, timers={"lifetime_seconds": 0})
    assert left(await scheduler.do("Update", old, timers={"timeout_seconds": HOUR})) == 4 * HOUR

    await grows_older(cluster, 3 * HOUR)
    for timers in ({"lifetime_seconds": 2 * HOUR}, {"lifetime_seconds": 0}):
        with refused(Reason.INVALID_ARGUMENT, "at most"):
            await scheduler.do("Update", fork, timers=timers)
    assert left(await scheduler.do("Update", fork, timers={"timeout_seconds": 2 * HOUR})) == HOUR
    for seconds in (600, 3000):
        changed = await scheduler.do("Update", fork, timers={"lifetime_seconds": seconds})
        assert left(changed) == seconds
