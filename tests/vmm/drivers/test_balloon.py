"""Memory goes back to the host, and nothing that is in use goes with it. For every driver."""

import asyncio
import re
import shlex
from pathlib import Path

import pytest

from caisson_proto.api.v1.sandbox_pb2 import Shape
from caisson_vmm.drivers.firecracker.api import request
from caisson_vmm.drivers.firecracker.driver import reports_free_pages
from caisson_vmm.host import layout
from caisson_vmm.images.cache import file_digest
from tests.support.installation import Installation, wait_for
from tests.support.size import only_full, size
from tests.support.worker import SHAPE, Worker

ROOMY = Shape(cpus=1, memory_mib=512, disk_mib=SHAPE.disk_mib)
IDLE_SECONDS = 2
ROGUE = f"sudo python3 -c {shlex.quote(Path(__file__).with_name('rogue_balloon.py').read_text())}"
SUMS = "cd /dev/shm; cksum *"


@pytest.fixture(scope="module")
def worker(needs_vm):
    shape = {"default_memory_mib": ROOMY.memory_mib, "default_disk_mib": ROOMY.disk_mib}
    settings = {"scheduler": {"pool_size": 0, **shape}, "vmm": {"drop_cache_seconds": IDLE_SECONDS}}
    with Installation(settings) as installation, Worker(installation) as worker:
        worker.prepare(shape=ROOMY)
        yield worker


def private_mib(worker, ref):
    status = Path(f"/proc/{worker.pid(ref)}/status").read_text()
    return int(re.search(r"RssAnon:\s+(\d+)", status)[1]) >> 10


def guest_mib(worker, ref, name):
    return int(worker.run(ref, f"grep ^{name}: /proc/meminfo").stdout.split()[1]) >> 10


def await_release(worker, ref, down_to):
    """Firecracker before 1.14 takes no reports, so there the same pages go by inflation."""
    platform = layout.read_record(worker.folder(ref)).spec.platform
    by_hand = platform.driver == "firecracker" and not reports_free_pages(platform.version)

    def inflate(mib):
        asyncio.run(request(worker.folder(ref) / "api", "PATCH", "/balloon", {"amount_mib": mib}))

    if by_hand:
        inflate(guest_mib(worker, ref, "MemFree") - 16)
    wait_for(lambda: private_mib(worker, ref) <= down_to, f"a fall to {down_to} MiB")
    if by_hand:
        inflate(0)
        wait_for(lambda: guest_mib(worker, ref, "MemFree") > ROOMY.memory_mib // 2, "deflation")


def fill(name, mib):
    """No two pages are the same, and the content depends only on the name."""
    pages = f"print pack('a8 N', '{name}', $_), 'x' x 4084 for 1 .. {mib << 8}"
    return f"perl -e {shlex.quote(pages)} > {name}"


def write(worker, ref, **files):
    steps = [fill(name, mib) for name, mib in files.items()]
    return worker.run(ref, "; ".join(["cd /dev/shm", *steps, SUMS])).stdout


def release(worker, ref, name, mib):
    held = private_mib(worker, ref)
    sums = worker.run(ref, f"rm /dev/shm/{name}; {SUMS}").stdout
    await_release(worker, ref, held - mib * 3 // 4)
    return sums


def test_memory_that_a_guest_frees_goes_back_to_the_host(worker):
    with worker.machine(shape=ROOMY) as ref:
        base = file_digest(worker.folder(ref) / layout.MEMORY)
        kept, before = write(worker, ref, kept=4), private_mib(worker, ref)
        holder = worker.detach(ref, "exec perl -e '$_ = 1; $_ x= 200 << 20; sleep'", 600)
        wait_for(lambda: private_mib(worker, ref) > before + 195, "the rise")
        held = private_mib(worker, ref)
        worker.run(ref, f"kill {holder}")
        await_release(worker, ref, held - 180)
        assert worker.run(ref, SUMS).stdout == kept
        assert file_digest(worker.folder(ref) / layout.MEMORY) == base


def test_an_idle_guests_page_cache_goes_back_too_and_it_stays_idle(worker):
    mib = size(usual=120, full=200)
    with worker.machine(shape=ROOMY) as ref:
        before = private_mib(worker, ref)
        written = worker.run(ref, f"cd; {fill('file', mib)}; sync; cksum file").stdout
        held = private_mib(worker, ref)
        assert held > before + mib * 3 // 4

        def cached_mib():
            samples = worker.call("ReadUsage", machine=ref).samples
            return samples[-1].memory_cached_bytes >> 20

        wait_for(lambda: worker.status(ref).idle_seconds > IDLE_SECONDS, "idleness")
        idle = [worker.status(ref).idle_seconds]

        def is_dropped():
            idle.append(worker.status(ref).idle_seconds)
            return cached_mib() < mib * 3 // 4 and idle[-1] > idle[0] + 2

        wait_for(is_dropped, "the drop")
        assert idle == sorted(idle)
        await_release(worker, ref, held - mib // 2)
        assert worker.run(ref, "cksum ~/file | sed 's,/.*/,,'").stdout == written


@only_full
def test_commands_can_take_all_their_memory_while_it_is_reported_and_saved(worker):
    with worker.machine(shape=ROOMY) as ref:
        most = int(worker.run(ref, "cat /sys/fs/cgroup/commands/memory.max").stdout) >> 20
        assert most > guest_mib(worker, ref, "MemTotal") - 128
        for pause in range(8):
            worker.run(
                ref, f"sleep {pause * 0.3}; dd if=/dev/zero of=/dev/null bs={most - 8}M count=1"
            )
            if pause % 4 == 3:
                worker.snapshot(ref)
        assert worker.run(ref, "grep oom_kill /proc/vmstat").stdout.split()[1] == "0"


def test_saves_and_their_forks_are_right_after_a_release(worker):
    """`freed` comes back with the bytes that the first save hashed, often in the same pages."""
    saved = {}
    with worker.machine(shape=ROOMY) as ref:
        sums = write(worker, ref, kept=4, freed=48)
        first = worker.snapshot(ref)
        with worker.machine(snapshot_id=first) as fork:
            # Here a released page goes back to what the snapshot has, and not to the base's.
            write(worker, fork, freed=48, more=48)
            release(worker, fork, "more", 48)
            worker.snapshot(fork)
            worker.run(fork, "rm /dev/shm/freed")
            forked = write(worker, fork, other=16)
            saved[worker.snapshot(fork, leave_paused=True)] = forked
        if size(usual=False, full=True):
            left = release(worker, ref, "freed", 48)
            saved[worker.snapshot(ref)] = left
            assert write(worker, ref, freed=48) == sums
            saved[worker.snapshot(ref)] = sums
    for snapshot, expected in {first: sums, **saved}.items():
        with worker.machine(snapshot_id=snapshot) as resumed:
            assert worker.run(resumed, SUMS).stdout == expected


def test_a_guest_that_gives_away_pages_in_use_harms_only_itself(worker):
    with worker.machine(shape=ROOMY) as rogue, worker.machine(shape=ROOMY) as neighbour:
        base = file_digest(worker.folder(neighbour) / layout.MEMORY)
        # Preparing a base runs it, so both have it in the same pages.
        assert int(worker.run(rogue, f"{ROGUE} /bin/echo").stdout) == 1024
        assert worker.run(neighbour, "/bin/echo unharmed").stdout == "unharmed\n"
        assert file_digest(worker.folder(neighbour) / layout.MEMORY) == base
        with worker.machine(snapshot_id=worker.snapshot(rogue, leave_paused=True)) as fork:
            assert worker.run(fork, "echo alive").stdout == "alive\n"
