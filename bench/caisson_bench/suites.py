"""Runs a suite by its name."""

import os

from caisson import Client
from caisson.cli.output import note
from caisson_bench import (
    burst,
    commands,
    create,
    crowd,
    files,
    gateway,
    idle,
    scale,
    startup,
    state,
    telemetry,
)
from caisson_bench.figures import Figure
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
}


def run(suite: str, samples: int | None) -> list[Figure]:
    if suite == "gateway":
        return gateway.measure(note)
    if suite == "scale":
        return scale.measure(scale.Size(samples=samples or scale.Size.samples), note)
    if suite == "telemetry":
        return telemetry.measure(samples or 20, note)
    if not os.environ.get("CAISSON_URL"):
        ensure_running()
    if suite == "startup":
        return startup.measure(Client.default(), samples or 20, note)
    measure, usual = _ON_THE_WORKER[suite]
    return measure(Client.default(), load_settings(), samples or usual, note)
