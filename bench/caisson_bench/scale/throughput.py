"""Many creates at once, with a database that is near and one that is further away.

A lock that is held across round trips bounds the rate, and shows when those take longer. Both
distances go through the same relay, and take turns.
"""

import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from signal import SIGUSR1, SIGUSR2
from statistics import median
from typing import Any

from caisson.cli.output import note
from caisson_bench.harness.figures import Figure
from caisson_bench.harness.sampling import timed
from caisson_bench.scale.calls import Api, at_once
from caisson_bench.scale.cluster import RELAY, Cluster, Running, new_site
from caisson_bench.scale.locks import Shares, shares_during
from caisson_bench.scale.rounds import GRANTED, PLACED, POOLED, REQUESTS, wait_for_pools
from caisson_bench.scale.size import Size

_DELAY_MS = 2
_AT_LEAST = 0.8
_MOST_PERCENT = 25
_LIMITED = "with a policy and a quota"
# No burst comes near it.
_QUOTA = {"sandboxes": 10**5, "cpus": 10**5, "memory_mib": 10**8, "storage_mib": 10**9}


@dataclass
class _Readings:
    """At one distance, by kind of create."""

    per_second: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    shares: dict[str, Shares] = field(default_factory=dict)
    round_trip_ms: float = 0


def measure(size: Size) -> list[Figure]:
    near, far = _Readings(), _Readings()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder, new_site(Path(folder)) as site:
        note(f"throughput: {size.workers} simulated workers join a private cluster")
        cluster = replace(Cluster.new(site, "fleet", size.workers), delay_ms=_DELAY_MS)
        with cluster.running() as running:
            for kind, (api, asked) in _kinds(running.api).items():
                note(f"throughput: creates {kind}")
                burst = _Burst(api, asked, size)
                burst.rate()  # Makes the connections and the statements' plans.
                for _ in range(size.rounds):
                    for into in _in_turn(running, near, far):
                        into.per_second[kind].append(burst.rate())
                # Apart from the rates, since looking at locks takes CPU and locks of its own.
                for into in _in_turn(running, near, far):
                    burst.prepare()
                    into.shares[kind] = shares_during(cluster, burst.create)
                    burst.delete()
            for into in _in_turn(running, near, far):
                into.round_trip_ms = cluster.round_trip_ms()
    return list(_figures(near, far))


def _kinds(api: Api) -> dict[str, tuple[Api, Mapping[str, object]]]:
    api.call("POST", "/v1/scopes/create", {"scope": "tenant"})
    api.call("POST", "/v1/quotas", {"scope": "tenant", "quota": _QUOTA})
    key = api.call("POST", "/v1/keys", {"scope": "tenant", "role": "ROLE_USE"})["token"]
    return {
        PLACED: (api, REQUESTS[PLACED]),
        _LIMITED: (api.with_key(key), REQUESTS[GRANTED]),
        POOLED: (api, REQUESTS[POOLED]),
    }


def _in_turn(running: Running, near: _Readings, far: _Readings) -> Iterator[_Readings]:
    for readings, signal in ((near, SIGUSR2), (far, SIGUSR1)):
        os.kill(running.pids[RELAY], signal)
        yield readings


class _Burst:
    def __init__(self, api: Api, asked: Mapping[str, object], size: Size) -> None:
        self._api, self._asked, self._count = api, asked, size.crowd_burst
        self._at_once = partial(at_once, clients=size.crowd)
        self._made: list[dict[str, Any]] = []

    def prepare(self) -> None:
        if not self._asked.get("skip_pool"):
            self._api.delete(self._api.create(self._asked))
            wait_for_pools(self._api)

    def create(self) -> None:
        self._made = self._at_once(self._api.create, [self._asked] * self._count)

    def delete(self) -> None:
        self._at_once(self._api.delete, self._made)

    def rate(self) -> float:
        self.prepare()
        milliseconds, _ = timed(self.create)
        self.delete()
        return self._count / milliseconds * 1000


def _figures(near: _Readings, far: _Readings) -> Iterator[Figure]:
    figure, delayed = partial(Figure, simulated=True), f"{_DELAY_MS} ms added"
    yield Figure(f"Round trip, {delayed}", far.round_trip_ms, "ms", "no delay", near.round_trip_ms)
    for kind, rates in far.per_second.items():
        name, baseline = f"Burst {kind}, {delayed}", median(near.per_second[kind])
        yield figure(name, median(rates), "creates/s", "no delay", baseline, at_least=_AT_LEAST)
    # Each is that of the burst in which it was highest.
    for distance, readings in (("no delay", near), (delayed, far)):
        bursts = list(readings.shares.values())
        for lock in bursts[0].held:
            percent = 100 * max(shares.held[lock] for shares in bursts)
            yield figure(f"Lock on {lock}, {distance}", percent, "%", at_most=_MOST_PERCENT)
        percent = 100 * max(shares.waiting for shares in bursts)
        yield figure(f"Some transaction waits for a lock, {distance}", percent, "%")
