"""One round of measurements on a running cluster, which it leaves with the sandboxes it had."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from caisson_bench.harness.sampling import timed
from caisson_bench.scale.calls import Api, at_once
from caisson_bench.scale.cluster import Running
from caisson_bench.scale.size import Size

PLACED, POOLED, GRANTED = "without pools", "with pools", "with a policy, without pools"
REQUESTS: dict[str, dict[str, object]] = {
    PLACED: {"skip_pool": True},
    GRANTED: {"skip_pool": True, "policy": {"allow": [{"host": "example.com"}]}},
    POOLED: {},
}
# Timed creates begin this far apart, so that they meet all of the periodic work.
_SPACING_SECONDS = 0.04
_TIMEOUT_SECONDS = 180

_Series = dict[str, list[float]]


@dataclass
class Readings:
    """Of one cluster, over all rounds."""

    # By kind of create.
    milliseconds: _Series = field(default_factory=lambda: defaultdict(list))
    per_second: _Series = field(default_factory=lambda: defaultdict(list))
    pooled_share: list[float] = field(default_factory=list)
    # By process: with no call, and for a create with a policy and its delete.
    idle_cores: _Series = field(default_factory=lambda: defaultdict(list))
    cpu_milliseconds: _Series = field(default_factory=lambda: defaultdict(list))


def _cpu_seconds(pids: Mapping[str, int]) -> dict[str, float]:
    """Of each process with its children, living or ended."""
    ticks: Counter[int] = Counter()
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            fields = path.read_bytes().rpartition(b")")[2].split()
            for pid in (int(path.parent.name), int(fields[1])):
                ticks[pid] += sum(map(int, fields[11:15]))
    return {name: ticks[pid] / os.sysconf("SC_CLK_TCK") for name, pid in pids.items()}


def _spent(pids: Mapping[str, int], work: Callable[[], object]) -> tuple[float, dict[str, float]]:
    """The seconds that the work took, and the CPU seconds of each process meanwhile."""
    before = _cpu_seconds(pids)
    milliseconds, _ = timed(work)
    after = _cpu_seconds(pids)
    return milliseconds / 1000, {name: after[name] - before[name] for name in pids}


def wait_for_pools(api: Api) -> None:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not all(
        pools and all(pool.get("warm", 0) >= pool["target"] for pool in pools)
        for pools in (worker.get("pools") for worker in api.workers())
    ):
        if time.monotonic() > deadline:
            raise RuntimeError("The simulated workers' pools do not fill.")
        time.sleep(0.5)


def _one_by_one(api: Api, kind: str, count: int) -> list[float]:
    made, times = [], []
    for _ in range(count):
        taken, sandbox = timed(partial(api.create, REQUESTS[kind]))
        made.append(sandbox)
        times.append(taken)
        time.sleep(max(_SPACING_SECONDS - taken / 1000, 0))
    at_once(api.delete, made)
    return times


def _burst(api: Api, kind: str, count: int, into: Readings) -> None:
    made: list[dict[str, Any]]
    taken, made = timed(partial(at_once, api.create, [REQUESTS[kind]] * count))
    into.per_second[kind].append(count / taken * 1000)
    if kind == POOLED:
        into.pooled_share.append(sum(bool(each.get("from_pool")) for each in made) / count)
    at_once(api.delete, made)


def take_round(running: Running, size: Size, into: Readings) -> None:
    api = running.api
    # Makes the connections and the statements' plans, and asks for the pool.
    at_once(api.delete, at_once(api.create, [*REQUESTS.values()] * (size.burst // 20 + 1)))
    wait_for_pools(api)
    seconds, idle = _spent(running.pids, partial(time.sleep, size.watch_seconds))
    for name, used in idle.items():
        into.idle_cores[name].append(used / seconds)
    for kind in (PLACED, POOLED):
        into.milliseconds[kind] += _one_by_one(api, kind, size.samples)
    for kind in REQUESTS:
        wait_for_pools(api)
        seconds, busy = _spent(running.pids, partial(_burst, api, kind, size.burst, into))
        if kind == GRANTED:
            for name, used in busy.items():
                beyond_idle = used - into.idle_cores[name][-1] * seconds
                into.cpu_milliseconds[name].append(beyond_idle * 1000 / size.burst)
