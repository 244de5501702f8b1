"""A further snapshot after a small change, with much on the disk and with little."""

from collections import defaultdict
from contextlib import ExitStack, closing
from statistics import median

from caisson import Client, Sandbox
from caisson.cli.output import note
from caisson_bench.harness.figures import Figure
from caisson_bench.harness.filling import fill_disk
from caisson_bench.harness.sampling import settle, timed
from caisson_lib.settings import Settings

LARGE, SMALL, CHANGED = 2 << 30, 100_000_000, 10_000_000
# The guest's clock is set after a stop, so the longest gap between two readings is the stop.
_WATCH = """
import os, time
print(flush=True)
last, longest = time.time(), 0
while not os.path.exists("/dev/shm/saved"):
    time.sleep(0.02)
    longest, last = max(longest, time.time() - last), time.time()
os.unlink("/dev/shm/saved")
print(longest * 1000)
"""


def measure(client: Client, settings: Settings, samples: int) -> list[Figure]:
    found: dict[tuple[str, int], list[float]] = defaultdict(list)
    with ExitStack() as stack:
        boxes = {}
        for size in (LARGE, SMALL):
            note(f"saves: writing {size / 1e6:.0f} MB")
            created = Sandbox.create(disk="4G", checkpoint_every=0, client=client, on_progress=note)
            boxes[size] = box = stack.enter_context(created)
            fill_disk(box, "kept", size)
            stack.callback(client.snapshots.delete, box.snapshot())
        for sample in range(samples):
            note(f"saves: sample {sample + 1} of {samples}")
            for size, box in boxes.items():
                fill_disk(box, f"changed-{sample}", CHANGED)
                watcher = box.processes.start(["python3", "-c", _WATCH])
                with closing(watcher.output()) as output:
                    next(output)
                settle(client)
                taken, snapshot = timed(box.snapshot)
                stack.callback(client.snapshots.delete, snapshot)
                box.files.write("/dev/shm/saved", b"")
                found["taken", size].append(taken)
                found["stopped", size].append(float(watcher.wait().stdout))
        emulated = box.info.emulated
    rows = {"a further snapshot at 2 GiB": "taken", "the guest's stop for it": "stopped"}
    baseline = "the same at 100 MB"
    return [
        Figure(
            name,
            median(found[key, LARGE]),
            "ms",
            baseline,
            median(found[key, SMALL]),
            1.5,
            None,
            emulated,
        )
        for name, key in rows.items()
    ]
