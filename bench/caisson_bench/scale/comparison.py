"""One run: the same creates on an empty fleet, a full one, and a full one with a long history.

The three are copies of one cluster. They take turns, and only one runs at a time, so that a host
whose speed drifts favours none of them.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from caisson.cli.output import note
from caisson_bench.harness.figures import Figure
from caisson_bench.harness.sampling import percentile
from caisson_bench.scale import history, plans
from caisson_bench.scale.calls import at_once
from caisson_bench.scale.cluster import Cluster, Site, new_site
from caisson_bench.scale.rounds import GRANTED, POOLED, REQUESTS, Readings, take_round
from caisson_bench.scale.size import Size

_AT_MOST = 1.5


def measure(size: Size) -> list[Figure]:
    # Not in /tmp, which may be memory: commits are to reach a disk.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder, new_site(Path(folder)) as site:
        empty, live, ended = prepare(site, size)
        before, after = history.stored_bytes(live), history.stored_bytes(ended)
        readings = {cluster: Readings() for cluster in (empty, live, ended)}
        for number in range(size.rounds):
            for cluster, into in readings.items():
                note(f"scale: round {number + 1} of {size.rounds}, {cluster.name}")
                with cluster.running() as running:
                    take_round(running, size, into)
                    _check_running(cluster, 0 if cluster is empty else size.live)
        note("scale: explaining every statement")
        most_read = max(plans.rows_read(ended).values())
        searched = max(plans.rows_searched(ended).values())
    full = f"{size.live:,} live"
    both = f"{full} and {size.ended:,} ended"
    return [
        *_compared(full, readings[live], readings[empty]),
        *_compared(both, readings[ended], readings[empty]),
        Figure("Most rows read by a search of ended sandboxes", searched, "rows"),
        Figure("Most rows read by any other statement", most_read, "rows", "live", size.live, 3),
        *_costs(both, readings[ended], readings[empty]),
        *(
            Figure(f"Stored for an ended sandbox, {name}", (total - before[name]) / size.ended, "B")
            for name, total in after.items()
        ),
    ]


def prepare(site: Site, size: Size) -> tuple[Cluster, ...]:
    note(f"scale: {size.workers} simulated workers join a private cluster")
    empty = Cluster.new(site, "empty", size.workers)
    with empty.running() as running:
        running.api.delete(running.api.create(REQUESTS[GRANTED]))
    note(f"scale: creating {size.live:,} sandboxes")
    live = empty.copy("live")
    with live.running() as running:
        at_once(running.api.create, [REQUESTS[GRANTED]] * size.live)
    note(f"scale: recording {size.ended:,} ended sandboxes")
    ended = live.copy("ended")
    history.add_ended(ended, size.ended)
    # Now, so that no cluster's round pays for another's.
    for cluster in (empty, live, ended):
        cluster.sql("VACUUM ANALYZE; CHECKPOINT")
    return empty, live, ended


def _check_running(cluster: Cluster, wanted: int) -> None:
    query = "SELECT count(*) FROM sandboxes WHERE worker_id IS NOT NULL AND state = 'running'"
    found = int(cluster.sql(query))
    if found != wanted:
        raise RuntimeError(f"The fleet has {found} running sandboxes, and should have {wanted}.")


def _figure(name: str, value: float, unit: str, empty: float, most: float | None = None) -> Figure:
    return Figure(name, value, unit, "empty fleet", empty, at_most=most, simulated=True)


def _compared(fleet: str, own: Readings, empty: Readings) -> Iterator[Figure]:
    for kind, times in own.milliseconds.items():
        for rank in (50, 90):
            value, baseline = percentile(times, rank), percentile(empty.milliseconds[kind], rank)
            yield _figure(f"Create {kind}, p{rank}, {fleet}", value, "ms", baseline, _AT_MOST)
    for kind, rates in own.per_second.items():
        baseline = median(empty.per_second[kind])
        yield _figure(f"Burst {kind}, {fleet}", median(rates), "creates/s", baseline)
    value, baseline = (100 * median(each.pooled_share) for each in (own, empty))
    yield _figure(f"Burst {POOLED}, found a warm VM, {fleet}", value, "%", baseline)


def _costs(fleet: str, own: Readings, empty: Readings) -> Iterator[Figure]:
    for name, cores in own.idle_cores.items():
        baseline = median(empty.idle_cores[name])
        yield _figure(f"CPU of {name} at rest, {fleet}", median(cores), "cores", baseline)
    for name, times in own.cpu_milliseconds.items():
        baseline = median(empty.cpu_milliseconds[name])
        yield _figure(f"CPU of {name} for a sandbox, {fleet}", median(times), "ms", baseline)
