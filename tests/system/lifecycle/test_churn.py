"""Creates and deletes go on while services are killed."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.installation import NAMES, wait_for
from tests.support.size import only_full, size
from tests.system.lifecycle.host import mark, marks

SANDBOXES = size(usual=30, full=100)
KILLS_OF_EACH = size(usual=1, full=2)


@pytest.fixture
def pooled(host):
    def restart_with(pool_size):
        host.installation.configure({"scheduler": {"pool_size": pool_size}})
        host.installation.kill("scheduler")
        host.installation.wait_ready()

    restart_with(2)
    yield
    restart_with(0)


@only_full
@pytest.mark.slow
def test_many_lives_amid_kills_leave_nothing_and_spare_the_running(host, pooled):
    installation, chance = host.installation, random.Random(2)
    survivors = [host.create(), host.create(allow=["example.test"])]
    sleepers = [box.processes.start("sleep 10000") for box in survivors]
    written = [mark(box) for box in survivors]
    pids = [host.vm_pid(box) for box in survivors]
    lived = []

    def life(number):
        box = host.create(allow=["example.test"] if number % 2 else [])
        assert box.files.exists("/")
        box.delete()
        lived.append(box)

    victims = [*NAMES] * KILLS_OF_EACH
    chance.shuffle(victims)
    with ThreadPoolExecutor(3) as threads:
        lives = []
        # Lives are let in a share at a time, so that every kill has some under way.
        for round_, victim in enumerate(victims):
            share = [threads.submit(life, n) for n in range(round_, SANDBOXES, len(victims))]
            lives += share
            share[chance.randrange(len(share) - 3)].result()
            time.sleep(chance.uniform(0, 0.2))
            installation.kill(victim)
            installation.wait_ready(victim)
        for each in lives:
            each.result()

    assert len({box.id for box in lived}) == SANDBOXES
    assert {box.id for box in host.sandboxes()} == {box.id for box in survivors}
    assert any(box.info.from_pool for box in lived)
    for box, sleeper, text, pid in zip(survivors, sleepers, written, pids, strict=True):
        assert (marks(box), host.vm_pid(box)) == ({text}, pid)
        assert box.run(f"kill -0 {sleeper.pid}").ok
    sequences = [event.sequence for event in host.client.events()]
    assert sequences == list(range(1, len(sequences) + 1))


@pytest.mark.parametrize(
    ("refill", "collect", "service"),
    [("begun", "marked", "vmm"), ("started", "removed", "scheduler")],
)
def test_background_work_goes_on_after_a_kill(host, client, pooled, refill, collect, service):
    installation = host.installation

    def warm():
        return sum(pool.warm for pool in client.workers.list()[0].pools)

    host.create()
    wait_for(lambda: warm() == 2, "a full pool")
    client.volumes.create("doomed", size=16)
    with (
        installation.failpoint(f"scheduler.refill.{refill}") as refilling,
        installation.failpoint(f"scheduler.gc.{collect}") as collecting,
    ):
        assert host.create().info.from_pool
        client.volumes.delete("doomed")
        refilling.wait(), collecting.wait()
        installation.kill(service)
    wait_for(lambda: warm() == 2 and len(host.machines()) == 4, "a full pool and no stray")
    wait_for(lambda: not host.objects(), "the collector")
    assert host.create().run("echo ok").stdout == "ok\n"
