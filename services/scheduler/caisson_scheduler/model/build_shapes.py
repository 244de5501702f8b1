"""How large a build's sandbox is."""

from collections.abc import Sequence

from caisson_lib.settings.scheduler import SchedulerSettings
from caisson_proto.scheduler.v1.fleet_pb2 import HeartbeatRequest
from caisson_scheduler.model.shape import Shape, default_shape


def build_shapes(
    settings: SchedulerSettings,
    template: Shape,
    runs_steps: bool,
    workers: Sequence[HeartbeatRequest],
) -> list[Shape]:
    """The shapes to try, largest first. The last is the template's own.

    Each needs a base snapshot, so they vary as little as they can.
    """
    usual = default_shape(settings)
    shapes = [usual]
    if runs_steps:
        # With two emulated CPUs, a guest's kernel can panic in the middle of a build.
        most_cpus = max(1 if each.emulated else each.capacity.cpus for each in workers)
        most_memory = max(each.capacity.memory_mib for each in workers)
        cpus = min(settings.build_cpus, most_cpus)
        memory = settings.build_memory_mib
        # A build leaves half of a small worker to its sandboxes.
        while memory > usual.memory_mib and 2 * memory > most_memory:
            memory //= 2
        largest = usual._replace(
            cpus=max(cpus, template.cpus), memory_mib=max(memory, template.memory_mib)
        )
        shapes, memory = [largest], largest.memory_mib
        while (memory := memory // 2) > template.memory_mib:
            shapes.append(usual._replace(cpus=template.cpus, memory_mib=memory))
    return list(dict.fromkeys([*shapes, template]))
