"""A module for each suite, and running one by its name."""

import os

from caisson import Client
from caisson_bench import gateway, scale
from caisson_bench.harness.figures import Figure
from caisson_bench.scale import vaults
from caisson_bench.suites import (
    builds,
    burst,
    commands,
    create,
    crowd,
    density,
    fetching,
    files,
    idle,
    neighbours,
    pager,
    saves,
    startup,
    state,
    telemetry,
    templates,
)
from caisson_host.commands.installation import ensure_running
from caisson_lib.settings import load_settings

# Those that start VMs, each with its usual number of samples.
_ON_THE_WORKER = {
    "create": (create.measure, 20),
    "commands": (commands.measure, 20),
    "files": (files.measure, 5),
    "idle": (idle.measure, 5),
    "burst": (burst.measure, 1),
    "crowd": (crowd.measure, 20),
    "state": (state.measure, 5),
    "saves": (saves.measure, 5),
    "builds": (builds.measure, 1),
}


def run(suite: str, samples: int | None, **template_sizes: int) -> list[Figure]:
    if suite == "gateway":
        return gateway.measure()
    if suite == "scale":
        return scale.measure(scale.Size(samples=samples or scale.Size.samples))
    if suite == "throughput":
        return scale.measure_throughput(scale.Size(rounds=samples or scale.Size.rounds))
    if suite == "vaults":
        return vaults.measure(vaults.Size(rounds=samples or vaults.Size.rounds))
    if suite == "neighbours":
        return neighbours.measure(load_settings(), samples or 3)
    if suite == "fetching":
        return fetching.measure(load_settings(), samples or 3)
    if suite == "density":
        return density.measure(load_settings(), samples or 20)
    if suite == "pager":
        return pager.measure(samples or 5)
    if suite == "telemetry":
        return telemetry.measure(samples or 20)
    if not os.environ.get("CAISSON_URL"):
        ensure_running()
    if suite == "startup":
        return startup.measure(Client.default(), samples or 20)
    if suite == "templates":
        return templates.measure(
            Client.default(), load_settings(), templates.Size(**template_sizes)
        )
    measure, usual = _ON_THE_WORKER[suite]
    return measure(Client.default(), load_settings(), samples or usual)
