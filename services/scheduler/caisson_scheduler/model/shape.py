"""A VM's CPUs, memory and disk, with every default filled in."""

from typing import NamedTuple, Self

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.settings.scheduler import LEAST_DISK_MIB, LEAST_MEMORY_MIB, SchedulerSettings
from caisson_proto.api.v1 import sandbox_pb2


class Shape(NamedTuple):
    cpus: int
    memory_mib: int
    disk_mib: int

    @classmethod
    def of(cls, shape: sandbox_pb2.Shape) -> Self:
        return cls(shape.cpus, shape.memory_mib, shape.disk_mib)

    def to_proto(self) -> sandbox_pb2.Shape:
        return sandbox_pb2.Shape(cpus=self.cpus, memory_mib=self.memory_mib, disk_mib=self.disk_mib)

    def covering(self, other: "Shape") -> "Shape":
        return Shape(*map(max, self, other))

    def __str__(self) -> str:
        cpus = "1 CPU" if self.cpus == 1 else f"{self.cpus} CPUs"
        return f"{cpus}, {self.memory_mib} MiB of memory and {self.disk_mib} MiB of disk"


def default_shape(settings: SchedulerSettings) -> Shape:
    return Shape(settings.default_cpus, settings.default_memory_mib, settings.default_disk_mib)


def requested_shape(asked: sandbox_pb2.Shape, default: Shape) -> Shape:
    shape = Shape(*(given or usual for given, usual in zip(Shape.of(asked), default, strict=True)))
    if shape.memory_mib < LEAST_MEMORY_MIB or shape.disk_mib < LEAST_DISK_MIB:
        raise CaissonError(
            Reason.IMPOSSIBLE_SIZE,
            f"A sandbox of {shape} is too small. Ask for at least {LEAST_MEMORY_MIB} MiB of memory "
            f"and {LEAST_DISK_MIB} MiB of disk.",
        )
    return shape


def require_boot(holder: str, saved: Shape, wanted: Shape, cold: bool) -> None:
    """A guest can be given a larger disk as it runs, and nothing else."""
    if cold or wanted == saved._replace(disk_mib=max(saved.disk_mib, wanted.disk_mib)):
        return
    raise CaissonError(
        Reason.INVALID_ARGUMENT,
        f"{holder} has {saved}. To run with {wanted} it needs a reboot. "
        "Pass `--cold`: files stay, and processes end.",
    )
