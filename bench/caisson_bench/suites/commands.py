"""What Caisson adds to a command: in a new sandbox, and in one that has long been running."""

import asyncio
import time
from functools import partial
from statistics import median

from caisson import Client, Sandbox
from caisson.cli.output import note
from caisson_bench.harness.bare import Bare
from caisson_bench.harness.figures import Figure
from caisson_bench.harness.sampling import settle, timed
from caisson_lib.settings import Settings

_COMMANDS = {"true": ["true"], "python3": ["python3", "-c", "print(6*7)"]}
_WARMING_RUNS = 10
# A command is far shorter than a create, and so can have more samples.
_RUNS_PER_SAMPLE = 5


def measure(client: Client, settings: Settings, samples: int) -> list[Figure]:
    with Sandbox.create(client=client, on_progress=note) as old:
        figures = [
            _first_command(client, old, name, argv, samples) for name, argv in _COMMANDS.items()
        ]
        note("commands: through the API, and straight to the agent")
        settle(client)
        return [*figures, asyncio.run(_round_trip(old, Bare(settings, old.info), samples))]


def _first_command(
    client: Client, old: Sandbox, name: str, argv: list[str], samples: int
) -> Figure:
    def create_and_run() -> Sandbox:
        box = Sandbox.create(client=client)
        box.run(argv, check=True)
        return box

    for _ in range(_WARMING_RUNS):
        old.run(argv, check=True)
    firsts, laters = [], []
    for sample in range(samples):
        note(f"commands: {name}, sample {sample + 1} of {samples}")
        settle(client)
        laters.append(timed(partial(old.run, argv, check=True))[0])
        settle(client)
        taken, box = timed(create_and_run)
        firsts.append(taken)
        box.delete()
    return Figure(
        f"create and run {name}",
        median(firsts),
        "ms",
        "in a long-running sandbox",
        median(laters),
        at_most=1.5,
        emulated=old.info.emulated,
    )


async def _round_trip(box: Sandbox, bare: Bare, samples: int) -> Figure:
    through, straight = [], []
    async with bare.running() as vm:
        for _ in range(_WARMING_RUNS + samples * _RUNS_PER_SAMPLE):
            through.append(timed(partial(box.run, ["true"], check=True))[0])
            started = time.perf_counter()
            await vm.run(["true"])
            straight.append((time.perf_counter() - started) * 1000)
    return Figure(
        "true through the API",
        median(through[_WARMING_RUNS:]),
        "ms",
        "straight to the agent",
        median(straight[_WARMING_RUNS:]),
        at_most=1.25,
        emulated=box.info.emulated,
    )
