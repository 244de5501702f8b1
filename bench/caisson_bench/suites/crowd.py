"""Create on a worker that holds many sandboxes, against the same worker without them."""

from contextlib import ExitStack

from caisson import Client, Sandbox
from caisson.cli.output import note
from caisson_bench.harness.figures import Figure
from caisson_bench.harness.sampling import percentile, settle, timed
from caisson_lib.settings import Settings
from caisson_proto.api.v1.sandbox_pb2 import CreateSandboxRequest, Shape

_MOST = 300
_MEMORY_MIB = 192


def measure(client: Client, settings: Settings, samples: int) -> list[Figure]:
    with Sandbox.create(memory=_MEMORY_MIB, client=client, on_progress=note) as first:
        worker = next(each for each in client.workers.list() if each.id == first.info.worker_id)
    # A quarter of the room, since a VMM may count twice as much as so small a guest.
    fitting = (worker.capacity.memory_mib - worker.used_memory_mib) // 4 // _MEMORY_MIB
    count = min(fitting, worker.capacity.sandboxes * 4 // 5, _MOST)

    def create() -> Sandbox:
        request = CreateSandboxRequest(skip_pool=True, shape=Shape(memory_mib=_MEMORY_MIB))
        return Sandbox._create(client, request, None)

    def p50() -> float:
        times = []
        for sample in range(samples):
            note(f"crowd: sample {sample + 1} of {samples}")
            settle(client)
            taken, box = timed(create)
            box.delete()
            times.append(taken)
        return percentile(times, 50)

    alone = p50()
    with ExitStack() as others:
        note(f"crowd: starting {count} sandboxes")
        for _ in range(count):
            # Paused, so that what is measured is their number and not their use of the CPU.
            others.enter_context(create()).pause()
        crowded = p50()
    name = f"create with an empty pool beside {count} sandboxes, p50"
    return [Figure(name, crowded, "ms", "beside none", alone, 1.25, emulated=first.info.emulated)]
