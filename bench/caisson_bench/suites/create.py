"""Create, through the SDK and REST, with and without a warm pool."""

from functools import partial

from caisson import Client, Sandbox
from caisson.cli.output import note
from caisson_bench.harness.bare import Bare
from caisson_bench.harness.figures import Figure
from caisson_bench.harness.sampling import percentile, settle, timed
from caisson_lib.settings import Settings
from caisson_proto.api.v1.sandbox_pb2 import CreateSandboxRequest


def measure(client: Client, settings: Settings, samples: int) -> list[Figure]:
    with Sandbox.create(client=client, on_progress=note) as first:
        bare = Bare(settings, first.info)
    restores: list[float] = []
    times: dict[bool, list[float]] = {True: [], False: []}
    for sample in range(samples):
        note(f"create: sample {sample + 1} of {samples}")
        settle(client)
        restores.append(bare.restore_ms())
        for skip_pool in (True, False):
            settle(client)
            request = CreateSandboxRequest(skip_pool=skip_pool)
            taken, box = timed(partial(Sandbox._create, client, request, None))
            with box:
                box.run(["true"], check=True)
                times[box.info.from_pool].append(taken)

    def figure(name: str, pooled: bool, rank: int, at_most: float) -> Figure:
        value, baseline = percentile(times[pooled], rank), percentile(restores, rank)
        emulated = first.info.emulated
        return Figure(name, value, "ms", bare.name, baseline, at_most, emulated=emulated)

    empty = figure("create with an empty pool, p50", False, 50, 1.5)
    if not times[True]:
        note("create: pools are off (scheduler.pool_size), so they were not measured")
        return [empty]
    return [
        figure("create from the pool, p50", True, 50, 0.15),
        figure("create from the pool, p90", True, 90, 0.25),
        empty,
    ]
