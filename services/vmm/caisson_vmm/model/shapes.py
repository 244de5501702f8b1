"""The shape in which a stored machine starts."""

from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1.sandbox_pb2 import Shape


def shape_at_start(stored: Shape, asked: Shape, cold: bool) -> Shape:
    """Saved memory is of one VM's CPUs and memory, and of a disk that it has mounted."""
    shape = Shape()
    shape.CopyFrom(stored)
    shape.MergeFrom(asked)
    same_vm = (shape.cpus, shape.memory_mib) == (stored.cpus, stored.memory_mib)
    if not cold and not (same_vm and shape.disk_mib >= stored.disk_mib):
        raise CaissonError(
            Reason.INVALID_ARGUMENT,
            f"The saved state is of {_words(stored)}, so a sandbox of {_words(shape)} has to "
            "boot from its disk. Pass `--cold`: files stay, and processes end.",
        )
    return shape


def _words(shape: Shape) -> str:
    cpus = "1 CPU" if shape.cpus == 1 else f"{shape.cpus} CPUs"
    return f"{cpus}, {shape.memory_mib} MiB of memory and {shape.disk_mib} MiB of disk"
