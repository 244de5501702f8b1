import asyncio
from functools import partial

from caisson_lib.base.tasks import Tasks
from caisson_scheduler.controllers.work_queue import WorkQueue


async def test_tenants_take_turns_at_a_single_slot_and_each_keeps_its_order():
    jobs, done = WorkQueue(Tasks(), at_once=1), asyncio.Queue()

    async def work(name):
        await asyncio.sleep(0)
        done.put_nowait(name)

    names = ["a1", "a2", "a3", "a4", "b1", "b2", "c1"]
    for name in names:
        jobs.start(name, partial(work, name), tenant=name[0])
    assert [await done.get() for _ in names] == ["a1", "a2", "b1", "c1", "a3", "b2", "a4"]
