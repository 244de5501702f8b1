"""Suspend, resume and fork, of sandboxes that have each touched 100 MB of memory."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import median

from caisson import Client, Sandbox
from caisson.cli.output import note
from caisson_bench.harness.bare import Bare
from caisson_bench.harness.figures import Figure
from caisson_bench.harness.memory import anonymous_bytes, content_bytes, machine_folder, pid_in
from caisson_bench.harness.sampling import settle, timed
from caisson_lib.settings import Settings
from caisson_vmm.host import layout

SMALL, LARGE = 512, 4096
FORKS = 10
# Random, so that it neither compresses nor matches an earlier sample's chunks.
_TOUCH = "head -c 100000000 /dev/urandom > /dev/shm/touched"
_MB = 1e6


@contextmanager
def _touched(client: Client, memory: int) -> Iterator[Sandbox]:
    with Sandbox.create(memory=memory, client=client, on_progress=note) as box:
        # The first snapshot from a base also stores its template, which is no part of the cycle.
        client.snapshots.delete(box.snapshot())
        box.run(_TOUCH, check=True)
        settle(client)
        yield box


def _resume(box: Sandbox) -> None:
    box.resume()
    box.processes.list()


def _fork_memory(settings: Settings, forks: list[Sandbox]) -> tuple[float, float]:
    """What the forks use, and what they would with the snapshot's pages copied for each."""
    machines = [machine_folder(settings, fork.id) for fork in forks]
    files = {(m / layout.MEMORY).stat().st_ino: content_bytes(m / layout.MEMORY) for m in machines}
    private = [anonymous_bytes(machine, pid_in(machine)) for machine in machines]
    written, own = map(sum, zip(*private, strict=True))
    copies = sum(files[(machine / layout.MEMORY).stat().st_ino] for machine in machines)
    return (sum(files.values()) + written + own) / _MB, (copies + own) / _MB


def measure(client: Client, settings: Settings, samples: int) -> list[Figure]:
    found: dict[str, list[float]] = defaultdict(list)
    for sample in range(samples):
        note(f"state: sample {sample + 1} of {samples}")
        for memory in (LARGE, SMALL):
            with _touched(client, memory) as box:
                suspend, _ = timed(box.suspend)
                stored = box.snapshot()
                client.snapshots.delete(stored)
                settle(client)
                resume, _ = timed(partial(_resume, box))
            found[f"cycle {memory}"].append(suspend + resume)
            found[f"bytes {memory}"].append(stored.stored_bytes / _MB)
            found[f"resume {memory}"].append(resume)
        bare = Bare(settings, box.info)
        for _ in range(3):
            settle(client)
            found["bare"].append(bare.restore_ms())
        for count in (1, FORKS):
            with _touched(client, SMALL) as box, ExitStack() as stack:
                taken, forks = timed(partial(box.fork, count))
                found[f"fork {count}"].append(taken)
                for fork in forks:
                    stack.enter_context(fork)
                if count == FORKS:
                    for fork in forks:
                        fork.run("cksum /dev/shm/touched", check=True)
                    used, copied = _fork_memory(settings, forks)
                    found["used"].append(used)
                    found["copied"].append(copied)

    small = f"the same at {SMALL} MiB"
    rows = [
        ("suspend and resume at 4 GiB", f"cycle {LARGE}", "ms", small, f"cycle {SMALL}", 1.5),
        ("stored at 4 GiB", f"bytes {LARGE}", "MB", small, f"bytes {SMALL}", 1.5),
        ("resume to first reply", f"resume {SMALL}", "ms", bare.name, "bare", 1.3),
        ("ten forks", f"fork {FORKS}", "ms", "one fork", "fork 1", 4),
        ("memory of ten forks", "used", "MB", "ten full copies", "copied", 0.5),
    ]
    emulated = box.info.emulated
    return [
        Figure(name, median(found[key]), unit, other, median(found[base]), most, None, emulated)
        for name, key, unit, other, base, most in rows
    ]
