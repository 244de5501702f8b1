"""A quiet sandbox beside one that writes without end, with this worker's limits and with none.

It sets up an installation of its own, since it must change the worker's settings.
"""

import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import mean, median

from caisson import Client, Sandbox
from caisson.cli.output import note
from caisson_bench.harness.figures import Figure
from caisson_bench.harness.installation import PrivateInstallation
from caisson_bench.harness.sampling import percentile, timed
from caisson_lib.base.home import Home
from caisson_lib.settings import Settings

_LIMITS = ("disk_mib_per_second", "disk_operations_per_second", "disk_dirty_mib")
# The kernel begins to write only once much is dirty.
_LEAD_SECONDS = 10
_PROBE_SECONDS = 10
_COMMANDS = 20
# Past the guest's cache, which under emulation would be slower than the host's disk.
_WRITER = """
import mmap, os, select, sys, time
file = os.open("/var/tmp/endless", os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
os.posix_fallocate(file, 0, size := 7 << 30)
block, done = mmap.mmap(-1, 4 << 20), 0
block.write(os.urandom(len(block)))
began = time.monotonic()
while not select.select([sys.stdin], [], [], 0)[0]:
    done += os.pwrite(file, block, done % size)
os.fsync(file)
print(done / (time.monotonic() - began) / 1e6)
"""
_PROBE = """
import os, sys, time
file = os.open("/var/tmp/quiet", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
end = time.monotonic() + float(sys.argv[1])
while (began := time.monotonic()) < end:
    os.write(file, bytes(4096))
    os.fsync(file)
    print((time.monotonic() - began) * 1000)
    time.sleep(0.02)
"""


@dataclass
class _Run:
    # Milliseconds, by what was timed and by whether the writer ran.
    times: dict[tuple[str, bool], list[float]] = field(default_factory=lambda: defaultdict(list))
    # The writer's MB/s, by whether the quiet sandbox ran.
    rates: dict[bool, list[float]] = field(default_factory=lambda: defaultdict(list))
    dirty_mib: float = 0
    emulated: bool = False


def _dirty_mib() -> float:
    found = re.findall(r"^(?:Dirty|Writeback): +(\d+)", Path("/proc/meminfo").read_text(), re.M)
    return sum(map(int, found)) / 1024


@contextmanager
def _writing(box: Sandbox, rates: list[float]) -> Iterator[None]:
    writer = box.processes.start(["python3", "-c", _WRITER], open_stdin=True)
    time.sleep(_LEAD_SECONDS)
    yield
    writer.close_stdin()
    rates.append(float(writer.wait(check=True).stdout))


def _probe(box: Sandbox, run: _Run, beside: bool) -> None:
    result = box.run(["python3", "-c", _PROBE, str(_PROBE_SECONDS)], check=True)
    run.times["flush", beside] += map(float, result.stdout.split())
    for _ in range(_COMMANDS):
        run.times["command", beside].append(timed(partial(box.run, ["true"], check=True))[0])
        run.dirty_mib = max(run.dirty_mib, _dirty_mib() if beside else 0)


def _sample(client: Client, name: str, samples: int) -> _Run:
    create = partial(Sandbox.create, disk="8G", checkpoint_every=0, client=client, on_progress=note)
    with create() as quiet, create() as loud:
        run = _Run(emulated=quiet.info.emulated)
        quiet.run(["python3", "-c", _PROBE, "1"], check=True)
        for sample in range(samples):
            note(f"neighbours: {name}, sample {sample + 1} of {samples}")
            _probe(quiet, run, beside=False)
            with _writing(loud, run.rates[True]):
                _probe(quiet, run, beside=True)
        # Until the pager has forgotten the quiet sandbox's flushes.
        time.sleep(_LEAD_SECONDS)
        for _ in range(samples):
            with _writing(loud, run.rates[False]):
                pass
    return run


def _quiet_figures(name: str, run: _Run) -> Iterator[Figure]:
    for kind, what, summary in (
        ("flush", "a flush beside a writer, mean", mean),
        ("flush", "a flush beside a writer, p99", partial(percentile, rank=99)),
        ("command", "a command beside a writer, p95", partial(percentile, rank=95)),
    ):
        beside, alone = summary(run.times[kind, True]), summary(run.times[kind, False])
        yield Figure(f"{what}, {name}", beside, "ms", "alone", alone, emulated=run.emulated)


def measure(settings: Settings, samples: int) -> list[Figure]:
    runs = {}
    with tempfile.TemporaryDirectory(prefix="caisson-bench-", dir="/var/tmp") as folder:
        Path(folder).chmod(0o711)
        installation = PrivateInstallation(Home(Path(folder, "home")), settings)
        for name, limited in (("limits on", True), ("limits off", False)):
            env = {
                f"CAISSON_VMM_{each.upper()}": str(getattr(settings.vmm, each) if limited else 0)
                for each in _LIMITS
            }
            with installation.running(0, **env) as client:
                runs[name] = _sample(client, name, samples)
    on, off = runs.values()
    figure = partial(Figure, baseline_name="limits off", emulated=on.emulated)
    return [
        *(each for name, run in runs.items() for each in _quiet_figures(name, run)),
        figure("the host's dirty pages", on.dirty_mib, "MiB", baseline=off.dirty_mib),
        *(
            figure(
                name,
                median(on.rates[beside]),
                "MB/s",
                baseline=median(off.rates[beside]),
                at_least=least,
            )
            for name, beside, least in (
                ("the writer, alone", False, 0.7),
                ("the writer, beside the quiet one", True, None),
            )
        ),
    ]
