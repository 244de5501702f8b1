"""Takes the samples in turn, and prints them. This is what runs inside the emulated host."""

import asyncio
import statistics
import sys
import time
import uuid

from caisson import Client, Sandbox
from caisson_bench.harness.sampling import settle
from caisson_proto.api.v1.sandbox_pb2 import CreateSandboxRequest
from caisson_vmm.drivers.detect import kvm_problem
from tests.support.installation import Installation, wait_for
from tests.system.firecracker.beside_microsandbox.peer import Peer

CPUS, MEMORY_MIB = 1, 512
SETTINGS = {
    "scheduler": {
        "pool_size": 1,
        "default_cpus": CPUS,
        "default_memory_mib": MEMORY_MIB,
        "reconcile_seconds": 8,
    },
}
# For what either side still clears up after a delete.
REST_SECONDS = 3


def first_output(client, pooled):
    word = uuid.uuid4().hex
    started = time.perf_counter()
    with Sandbox._create(client, CreateSandboxRequest(skip_pool=not pooled)) as box:
        output = box.run(["echo", word])
        taken = time.perf_counter() - started
        assert output.stdout == f"{word}\n", output.stderr
        assert (box.info.driver, box.info.from_pool) == ("firecracker", pooled)
    return taken * 1000


def in_turn(ways, samples, quieten=lambda: None):
    """Round 0 fills caches on both sides, and does not count."""
    times = {name: [] for name in ways}
    for number in range(samples + 1):
        for name, sample in ways.items():
            quieten()
            time.sleep(REST_SECONDS)
            times[name].append(sample())
            print(f"Round {number}: {name}: {times[name][-1]:,.0f} ms")
    return {name: taken[1:] for name, taken in times.items()}


def main(archive, samples):
    if problem := kvm_problem():
        raise SystemExit(f"This needs KVM, and {problem}. Run the package, not this module.")
    with asyncio.Runner() as runner:
        peer = Peer(CPUS, MEMORY_MIB)
        runner.run(peer.prepare(archive))
        theirs = {
            "microsandbox, create": lambda: runner.run(peer.boot()),
            "microsandbox, restore": lambda: runner.run(peer.restore()),
        }
        # Shows what Caisson's idle services, on the same CPU, cost the peer later on.
        times = in_turn({f"{name}, alone": way for name, way in theirs.items()}, samples)
        with Installation(SETTINGS, seeded=False) as site, Client(site.url, site.api_key) as client:
            site.wait_ready()
            # A pool begins with its first use.
            Sandbox.create(client=client).delete()
            wait_for(lambda: any(pool.warm for pool in client.workers.list()[0].pools), "the pool")
            ours = {
                "Caisson, empty pool": lambda: first_output(client, pooled=False),
                "Caisson, from the pool": lambda: first_output(client, pooled=True),
            }
            report(times | in_turn(theirs | ours, samples, lambda: settle(client)))


def report(times):
    print(f"\n{'Create to first output, ms':32}{'median':>8}{'least':>8}{'most':>8}")
    for name, taken in times.items():
        figures = statistics.median(taken), min(taken), max(taken)
        print(f"{name:32}" + "".join(f"{figure:8,.0f}" for figure in figures))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
