"""How much memory a worker has left, and which VMs are held when that runs out. All in MiB."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from caisson_proto.scheduler.v1.fleet_pb2 import HeartbeatRequest

# Less growth than this is ordinary work, until the shortage is critical.
NOTABLE_MIB = 4
# What a guest may take over a start or a save, whatever the shortage.
ALLOWANCE_MIB = 128
# What the vmm's own threads and buffers take for one save.
_SAVE_MIB = 224
# So that a save still fits when VMs are held.
_LEAST_HOST_STEP_MIB = 256
# More than a CPU can fault in, in pages of 4 KiB.
_MIB_PER_CPU_SECOND = 2048
_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.02, 0.5


class VmMemory(NamedTuple):
    size: int
    # Its VMM's private pages, which the host cannot drop.
    used: int
    reserved: bool = False
    # The worker's own, such as a base's. Its size was promised to no one.
    internal: bool = False

    @property
    def kept_free(self) -> int:
        return max(self.size - self.used, 0) if self.reserved else 0


class Level(NamedTuple):
    """What is free under one bound, and the unit of that bound's watermarks.

    2 steps    below this, no new sandbox comes, and guests drop their page cache sooner
    1 step     below this, warm VMs go and idle sandboxes are preempted, until two are free
    1/2 step   held VMs go on
    0          below this, VMs that grow are held
    -1 step    below this, so are those that barely grow, or grow during a start or a save
    """

    free: int
    step: int


@dataclass(frozen=True)
class Pressure:
    host: Level
    budget: Level
    # Otherwise its VMs fit even if all are full, and only the host can run short.
    overcommitted: bool

    @property
    def _binding(self) -> tuple[Level, ...]:
        if self.overcommitted:
            return self.host, self.budget
        # Half the margin, so that a small or busy host can still run what fits.
        return (Level(self.host.free + self.host.step, self.host.step // 2),)

    @property
    def free(self) -> int:
        return min(self.host.free, self.budget.free)

    @property
    def spare(self) -> int:
        return min(free - 2 * step for free, step in (self.host, self.budget))

    @property
    def shortfall(self) -> int:
        """How much should be freed."""
        return max((2 * step - free for free, step in self._binding if free < step), default=0)

    @property
    def tight(self) -> bool:
        return any(free < 2 * step for free, step in self._binding)

    @property
    def exhausted(self) -> bool:
        return any(free < 0 for free, _ in self._binding)

    @property
    def critical(self) -> bool:
        return any(free < -step for free, step in self._binding)

    @property
    def eased(self) -> bool:
        return all(free >= step // 2 for free, step in self._binding)

    def must_hold(self, vm: VmMemory, growth: int, in_operation: bool) -> bool:
        """`growth` is since memory was last not exhausted, or since the VM was last held."""
        if vm.reserved or not self.exhausted:
            return False
        if in_operation:
            return self.critical and growth > ALLOWANCE_MIB
        return growth > (0 if self.critical else NOTABLE_MIB)

    def may_save(self, under_way: int) -> bool:
        """One always may, since saves are how memory is freed."""
        return not under_way or (under_way + 1) * _SAVE_MIB <= self.host.free + self.host.step

    def seconds_to_next_look(self, cpus: int) -> float:
        """Too short for the guests to take all that is free."""
        seconds = min(free for free, _ in self._binding) / (cpus * _MIB_PER_CPU_SECOND)
        return min(max(seconds, _SHORTEST_SECONDS), _LONGEST_SECONDS)


def pressure_of(
    vms: Collection[VmMemory], offer: HeartbeatRequest, host_mib: int, available_mib: int
) -> Pressure:
    """`offer` is from `capacity_report`."""
    promised = [vm.size for vm in vms if not vm.internal]
    capacity, sizes = offer.capacity.memory_mib, sum(promised)
    kept_free = sum(vm.kept_free for vm in vms)
    host_step = max(host_mib // 64, _LEAST_HOST_STEP_MIB)
    with_vmms = sizes + len(promised) * offer.overhead_mib
    return Pressure(
        host=Level(available_mib - kept_free - 2 * host_step, host_step),
        budget=Level(capacity - kept_free - sum(vm.used for vm in vms), capacity // 16),
        overcommitted=sizes > capacity or 0 < offer.memory_limit_mib < with_vmms,
    )
