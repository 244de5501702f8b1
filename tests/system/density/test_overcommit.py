"""More sandboxes than fit by reservation, on real VMs."""

import os
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from caisson import Client, Sandbox
from caisson.errors import NoCapacityError
from caisson_bench.harness.agents import Agent
from caisson_bench.harness.installation import PrivateInstallation
from caisson_bench.suites import density
from caisson_host.installation import processes
from caisson_lib.base.home import Home
from caisson_vmm.host.delegation import ROOT, unified
from tests.support.installation import Installation, wait_for
from tests.support.size import only_full


@pytest.fixture(scope="module")
def small(needs_vm):
    with Installation({"vmm": {"memory_mib": 2048}}) as installation:
        yield installation


@contextmanager
def sandboxes(client):
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(Sandbox.create(client=client, **options))


@pytest.fixture
def create(small):
    with Client(small.url, small.api_key) as client, sandboxes(client) as create:
        yield create


def at_once(work, items):
    with ThreadPoolExecutor(len(items)) as threads:
        list(threads.map(work, items))


def kinds(agents):
    return {event.kind for agent in agents for event in agent.box.events()}


def test_sixteen_idle_sandboxes_fit_in_the_memory_of_four(small, create):
    boxes = [create() for _ in range(16)]
    with pytest.raises(NoCapacityError, match="promised 8192 of 8192 MiB"):
        create(wait=0)
    assert {(box.refresh().state, box.info.shape.memory_mib) for box in boxes} == {("running", 512)}
    assert "8G/8G" in small.cli("worker", "ls").stdout


def test_all_fill_their_memory_and_nothing_is_lost(create):
    reserved = Agent(create(reserve_memory=True))
    idle = Agent(create())
    idle.run(idle.writing(100))
    # Their data alone is more than the worker has, so some must be suspended. Which may vary.
    busy = [Agent(create()) for _ in range(5)]
    at_once(lambda agent: agent.run(agent.writing(330)), [reserved, *busy])
    at_once(Agent.check, [reserved, idle, *busy])
    assert kinds([reserved]) == {"created"}
    assert {"suspended", "resumed"} <= kinds([idle, *busy])
    assert kinds([idle, *busy]).isdisjoint({"lost", "out_of_memory"})


@pytest.fixture
def home():
    with tempfile.TemporaryDirectory(prefix="caisson-") as folder:
        Path(folder).chmod(0o711)
        yield Home(Path(folder, "home"))


@only_full
def test_without_the_guard_a_full_worker_kills_a_vm(small, home):
    private = PrivateInstallation(home, small.settings)
    with private.running(2560) as client, sandboxes(client) as create:
        agents = [Agent(create(checkpoint_every=0)) for _ in range(6)]
        machines = home.state("vmm") / "machines"
        pids = [int((machines / agent.box.id / "pid").read_text()) for agent in agents]
        if unified():  # The kernel's own brake.
            cgroup = Path(f"/proc/{pids[0]}/cgroup").read_text().strip().removeprefix("0::/")
            (ROOT / cgroup).with_name("memory.high").write_text("max")
        for agent in agents:
            agent.box.processes.start(["sh", "-c", 'sleep 10; exec "$@"', "", *agent.writing(330)])
        vmm = processes.find(home, "vmm")
        os.kill(vmm, signal.SIGSTOP)
        try:
            wait_for(lambda: any(map(has_died, pids)), "the host to kill a VM")
        finally:
            os.kill(vmm, signal.SIGCONT)
        wait_for(lambda: "lost" in kinds(agents), "the loss to show")


def has_died(pid):
    with open(f"/proc/{pid}/stat") as stat:
        return stat.read().rpartition(")")[2].split()[0] == "Z"


@only_full
def test_with_it_three_times_the_agents_lose_nothing_under_that_limit(small):
    figures = {each.name: each for each in density.measure(small.settings, 2, limit_mib=2560)}
    assert figures["agents in 2560 MiB"].ratio == 3
    assert figures["preemptions to fill and check"].value > 0
