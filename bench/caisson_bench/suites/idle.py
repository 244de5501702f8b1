"""The memory of a sandbox that has done nothing yet."""

import asyncio
from statistics import median

from caisson import Client, Sandbox
from caisson.cli.output import note
from caisson_bench.harness.bare import Bare
from caisson_bench.harness.figures import Figure
from caisson_bench.harness.memory import anonymous_bytes, machine_folder, pid_in
from caisson_bench.harness.sampling import settle
from caisson_lib.settings import Settings

_IDLE_SECONDS = 5


def measure(client: Client, settings: Settings, samples: int) -> list[Figure]:
    async def both(box: Sandbox) -> list[int]:
        async with Bare(settings, box.info).prepared() as vm:
            await vm.restore()
            await asyncio.sleep(_IDLE_SECONDS)
            folder = machine_folder(settings, box.id)
            ours = anonymous_bytes(folder, pid_in(folder))
            return [sum(ours), ours[0], *anonymous_bytes(vm.jail.folder, vm.pid)]

    Sandbox.create(client=client, on_progress=note).delete()
    found = []
    for sample in range(samples):
        note(f"idle: sample {sample + 1} of {samples}")
        settle(client)
        with Sandbox.create(client=client) as box:
            found.append(asyncio.run(both(box)))
    whole, guest, bare_guest, bare_rest = (median(each) / 1e6 for each in zip(*found, strict=True))
    bare, emulated = "a bare restored VM", box.info.emulated
    return [
        Figure("idle sandbox", whole, "MB", bare, bare_guest + bare_rest, 1.1, emulated=emulated),
        Figure("of which guest pages", guest, "MB", bare, bare_guest, emulated=emulated),
    ]
