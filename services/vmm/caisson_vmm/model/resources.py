"""What a VM may take of its host, and how much a worker offers."""

from dataclasses import dataclass

from caisson_lib.settings.vmm import VmmSettings
from caisson_proto.api.v1.sandbox_pb2 import Shape
from caisson_proto.api.v1.worker_pb2 import Capacity
from caisson_proto.scheduler.v1.fleet_pb2 import HeartbeatRequest

CPU_PERIOD_US = 100_000
# Firecracker's limit.
MAX_CPUS = 32
# A cloud's cheapest disk writes 125 MB/s, and `caisson down` saves eight VMs at once.
_SLOWEST_MIB_PER_SECOND = 8


@dataclass(frozen=True)
class Limits:
    memory_bytes: int
    cpu_quota_us: int
    tasks: int


def limits_for(shape: Shape, overhead_mib: int) -> Limits:
    """Enough for the guest, for its page tables, and for the VMM's own memory and I/O threads."""
    return Limits(
        memory_bytes=(shape.memory_mib + shape.memory_mib // 64 + overhead_mib) << 20,
        cpu_quota_us=shape.cpus * CPU_PERIOD_US + CPU_PERIOD_US // 2,
        tasks=shape.cpus + 128,
    )


def writing_seconds(shape: Shape) -> float:
    """How much longer a step may take that writes out up to all of a guest's memory."""
    return shape.memory_mib / _SLOWEST_MIB_PER_SECOND


def most_for_vms(host: int) -> int:
    return host * 15 // 16


def capacity_report(
    settings: VmmSettings, host_cpus: int, host_mib: int, overhead_mib: int
) -> HeartbeatRequest:
    """The part of a report that says how much fits. A `memory_mib` that is set is the only bound.

    By default guests get four fifths of the memory, and less if they are many and small: with
    their VMMs they leave a sixteenth, for their page tables and for the host.
    """
    limit_mib = 0 if settings.memory_mib else most_for_vms(host_mib)
    usual_mib = max(min(host_mib * 4 // 5, limit_mib - overhead_mib), 0)
    capacity = Capacity(
        cpus=min(settings.cpus or host_cpus, MAX_CPUS),
        memory_mib=settings.memory_mib or usual_mib,
        sandboxes=settings.max_sandboxes,
        disk_mib=settings.max_disk_mib,
    )
    return HeartbeatRequest(
        capacity=capacity, memory_limit_mib=limit_mib, overhead_mib=overhead_mib
    )
