"""Three times the agents that fit by reservation, under a cgroup's limit on the whole worker.

The baseline is as many agents with no limit, so that both sides share the CPUs alike. A command
that fails, a checksum that differs or a sandbox that is lost ends the suite with an error.
"""

import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from random import Random
from typing import TypeVar

from caisson import Client, Sandbox
from caisson.cli.output import note
from caisson.errors import NoCapacityError
from caisson_bench.harness.agents import Agent
from caisson_bench.harness.figures import Figure
from caisson_bench.harness.installation import PrivateInstallation
from caisson_bench.harness.sampling import percentile, timed
from caisson_lib.base.home import Home
from caisson_lib.settings import Settings

T = TypeVar("T")
R = TypeVar("R")

LIMIT_MIB = 4096
TIMES = 3
_MEMORY_MIB = 512
# What each keeps, and what it adds to be full.
_KEPT_MB, _MORE_MB = 100, 250
_WAIT_SECONDS = (3, 9)
_TROUBLE = ("lost", "out_of_memory")


def _all(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(work, items))


def _count_that_fit(client: Client) -> int:
    count = 0
    with ExitStack() as boxes, suppress(NoCapacityError):
        while True:
            boxes.enter_context(
                Sandbox.create(memory=_MEMORY_MIB, wait=0, client=client, on_progress=note)
            )
            count += 1
    return count


@contextmanager
def _agents(client: Client, count: int) -> Iterator[list[Agent]]:
    with ExitStack() as boxes:
        made = [Sandbox.create(memory=_MEMORY_MIB, client=client) for _ in range(count)]
        agents = [Agent(boxes.enter_context(box)) for box in made]
        for agent in agents:
            agent.run(agent.writing(_KEPT_MB))
        yield agents


def _work(turns: int, numbered: tuple[int, Agent]) -> list[float]:
    chance, agent = Random(numbered[0]), numbered[1]
    times = []
    for _ in range(turns):
        time.sleep(chance.uniform(*_WAIT_SECONDS))
        times.append(timed(partial(agent.check, [chance.choice(agent.pieces)]))[0])
    return times


def _p95(agents: list[Agent], turns: int) -> float:
    each = _all(partial(_work, turns), list(enumerate(agents)))
    return percentile([taken for times in each for taken in times], 95)


def _fill(agents: list[Agent]) -> float:
    """Seconds until all are full. Then all that they hold is checked, also at once."""
    commands = [(agent, agent.writing(_MORE_MB)) for agent in agents]
    taken, _ = timed(lambda: _all(lambda each: each[0].run(each[1]), commands))
    _all(Agent.check, agents)
    return taken / 1000


def _events(agents: list[Agent]) -> Counter[str]:
    kinds = Counter(event.kind for agent in agents for event in agent.box.events())
    if trouble := [kind for kind in _TROUBLE if kinds[kind]]:
        raise RuntimeError(f"Sandboxes had these events: {', '.join(trouble)}.")
    return kinds


def measure(settings: Settings, turns: int, limit_mib: int = LIMIT_MIB) -> list[Figure]:
    with tempfile.TemporaryDirectory(prefix="caisson-bench-", dir="/var/tmp") as folder:
        Path(folder).chmod(0o711)
        installation = PrivateInstallation(Home(Path(folder, "home")), settings)
        with installation.running(limit_mib, CAISSON_VMM_MEMORY_OVERCOMMIT="1") as client:
            fit = _count_that_fit(client)
        count = fit * TIMES
        note(f"density: {count} agents with no limit")
        with installation.running() as client, _agents(client, count) as agents:
            roomy_p95, roomy_fill = _p95(agents, turns), _fill(agents)
            if (kinds := _events(agents))["suspended"] or kinds["memory_wait_began"]:
                raise RuntimeError(f"This host has no room for {count} full sandboxes.")
        note(f"density: {count} agents in {limit_mib} MiB")
        with installation.running(limit_mib) as client, _agents(client, count) as agents:
            p95, at_work = _p95(agents, turns), _events(agents)
            (worker,) = client.workers.list()
            note("density: filling their memory")
            fill, in_all = _fill(agents), _events(agents)
    figure, room = partial(Figure, emulated=worker.emulated), "with no limit"
    return [
        figure(f"agents in {limit_mib} MiB", count, "agents", "by reservation", fit),
        figure(
            "memory of each", worker.resident_memory_mib / count, "MiB", "its size", _MEMORY_MIB
        ),
        figure("command of an agent, p95", p95, "ms", room, roomy_p95),
        figure("preemptions while they work", at_work["suspended"], "times"),
        figure("all fill their memory at once", fill, "s", room, roomy_fill),
        figure("preemptions to fill and check", (in_all - at_work)["suspended"], "times"),
    ]
