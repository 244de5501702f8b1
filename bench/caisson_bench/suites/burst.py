"""Far more creates at once than the pool holds."""

import asyncio
import time
from statistics import median

from caisson import AsyncClient, AsyncSandbox, Client, Sandbox
from caisson.cli.output import note
from caisson_bench.harness.bare import Bare
from caisson_bench.harness.figures import Figure
from caisson_bench.harness.sampling import settle
from caisson_lib.settings import Settings

_COUNT = 50
# So that all fit on a worker of 16 GiB.
_MEMORY_MIB = 192


def measure(client: Client, settings: Settings, samples: int) -> list[Figure]:
    with Sandbox.create(memory=_MEMORY_MIB, client=client, on_progress=note) as first:
        bare = Bare(settings, first.info)
    times, restores, pooled, failures = [], [], [], 0
    for sample in range(samples):
        note(f"burst: sample {sample + 1} of {samples}")
        settle(client)
        restores.append(bare.restore_ms(_COUNT))
        taken, warm, failed = asyncio.run(_create_all())
        times.append(taken)
        pooled.append(warm)
        failures += failed
    name, emulated = f"{_COUNT} creates at once, {max(pooled)} from the pool", first.info.emulated
    baseline = f"{_COUNT} {bare.name}s"
    return [
        Figure(name, median(times), "ms", baseline, median(restores), 1.5, emulated=emulated),
        Figure("of which failed", failures, "creates", at_most=0, emulated=emulated),
    ]


async def _create_all() -> tuple[float, int, int]:
    """Milliseconds until the last had answered, how many were warm, and how many failed."""
    # Without retries, which would hide a failure.
    async with AsyncClient(retry_for=0) as client:
        started = time.perf_counter()
        creates = [AsyncSandbox.create(memory=_MEMORY_MIB, client=client) for _ in range(_COUNT)]
        results = await asyncio.gather(*creates, return_exceptions=True)
        taken = (time.perf_counter() - started) * 1000
        boxes = [each for each in results if isinstance(each, AsyncSandbox)]
        await asyncio.gather(*(box.delete() for box in boxes))
    for problem in {str(each) for each in results if isinstance(each, BaseException)}:
        note(f"burst: a create failed: {problem}")
    return taken, sum(box.info.from_pool for box in boxes), _COUNT - len(boxes)
