"""The size of a machine, with every default filled in."""

from typing import NamedTuple, Self

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.settings.scheduler import LEAST_DISK_MIB, LEAST_MEMORY_MIB, SchedulerSettings
from caisson_proto.api.v1.sandbox_pb2 import Shape


class Size(NamedTuple):
    cpus: int
    memory_mib: int
    disk_mib: int

    @classmethod
    def of(cls, shape: Shape) -> Self:
        return cls(shape.cpus, shape.memory_mib, shape.disk_mib)

    def to_proto(self) -> Shape:
        return Shape(cpus=self.cpus, memory_mib=self.memory_mib, disk_mib=self.disk_mib)

    def __str__(self) -> str:
        cpus = "1 CPU" if self.cpus == 1 else f"{self.cpus} CPUs"
        return f"{cpus}, {self.memory_mib} MiB of memory and {self.disk_mib} MiB of disk"


def default_size(settings: SchedulerSettings) -> Size:
    return Size(settings.default_cpus, settings.default_memory_mib, settings.default_disk_mib)


def requested_size(shape: Shape, default: Size) -> Size:
    size = Size(*(asked or usual for asked, usual in zip(Size.of(shape), default, strict=True)))
    if size.memory_mib < LEAST_MEMORY_MIB or size.disk_mib < LEAST_DISK_MIB:
        raise CaissonError(
            Reason.IMPOSSIBLE_SIZE,
            f"A sandbox of {size} is too small. Ask for at least {LEAST_MEMORY_MIB} MiB of memory "
            f"and {LEAST_DISK_MIB} MiB of disk.",
        )
    return size
