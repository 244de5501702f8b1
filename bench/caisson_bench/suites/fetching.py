"""The first command from a snapshot, on a worker that has none of it and a slow bucket.

It sets up an installation of its own, since it must empty the worker again and again.
"""

import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median

from caisson import Client, Sandbox
from caisson.cli.output import note
from caisson_bench.harness.figures import Figure
from caisson_bench.harness.filling import fill_disk, fill_memory
from caisson_bench.harness.installation import PrivateInstallation
from caisson_bench.harness.sampling import settle, timed
from caisson_bench.harness.slow_bucket import NAME, slow_bucket
from caisson_lib.base.home import Home
from caisson_lib.settings import Settings
from caisson_vmm.store.buckets.base import LAYOUT
from caisson_vmm.store.buckets.folder import FolderBucket
from caisson_vmm.store.objects import HINTS

DISK, MEMORY = 2 << 30, 1 << 30
DELAY_SECONDS, BYTES_PER_SECOND = 0.02, 100e6
# For the guest's kernel and agent, beside what it holds.
_SPARE_MIB = 384


@contextmanager
def _empty(installation: PrivateInstallation) -> Iterator[Client]:
    """Runs it for the block, with a worker that has no base and no chunk."""
    shutil.rmtree(installation.home.state("vmm"), ignore_errors=True)
    with installation.running() as client:
        yield client


def _make_snapshot(client: Client, divisor: int) -> tuple[str, bool]:
    """Gives its id, and whether its VM was emulated."""
    note(f"fetching: writing {DISK // divisor >> 20} MiB of disk")
    memory = (MEMORY // divisor >> 20) + _SPARE_MIB
    with Sandbox.create(memory=memory, disk="4G", checkpoint_every=0, client=client) as box:
        fill_disk(box, "kept", DISK // divisor)
        fill_memory(box, MEMORY // divisor)
        return box.snapshot().id, box.info.emulated


def _first_command(client: Client, snapshot_id: str, stack: ExitStack) -> None:
    stack.enter_context(Sandbox.create(snapshot_id, client=client)).run("true", check=True)


def measure(settings: Settings, samples: int) -> list[Figure]:
    found: dict[tuple[bool, int], list[float]] = defaultdict(list)
    with (
        tempfile.TemporaryDirectory(prefix="caisson-bench-", dir="/var/tmp") as folder,
        slow_bucket(FolderBucket(Path(folder, NAME)), DELAY_SECONDS, BYTES_PER_SECOND) as endpoint,
    ):
        Path(folder).chmod(0o711)
        env = {"CAISSON_STORE_URL": f"s3://{NAME}", "CAISSON_STORE_ENDPOINT": endpoint}
        env |= dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), NAME)
        installation = PrivateInstallation(Home(Path(folder, "home")), settings, env)
        with _empty(installation) as client:
            made = {divisor: _make_snapshot(client, divisor) for divisor in (1, 10)}
        for sample in range(samples):
            note(f"fetching: sample {sample + 1} of {samples}")
            shutil.rmtree(Path(folder, NAME, LAYOUT, HINTS), ignore_errors=True)
            for started_before in (False, True):
                for divisor, (snapshot_id, _) in made.items():
                    with _empty(installation) as client:
                        settle(client)
                        with ExitStack() as stack:
                            taken, _ = timed(partial(_first_command, client, snapshot_id, stack))
                            settle(client)
                        settle(client)
                    found[started_before, divisor].append(taken)
    rows = {"first command from 2 GiB and 1 GiB": False, "the same after a start elsewhere": True}
    times = {key: median(values) for key, values in found.items()}
    return [
        Figure(name, times[key, 1], "ms", "a tenth of each", times[key, 10], 1.5, None, made[1][1])
        for name, key in rows.items()
    ]
