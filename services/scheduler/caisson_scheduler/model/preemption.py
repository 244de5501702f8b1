"""Which VMs a worker that is short of memory gives up. Nothing is lost: sandboxes are suspended."""

from collections.abc import Collection, Sequence
from enum import StrEnum, auto
from typing import NamedTuple

from caisson_proto.vmm.v1.machine_pb2 import MachineStatus
from caisson_scheduler.model.drift import WAITS_FOR_DISK, VmRecord, has_ended
from caisson_scheduler.model.states import State

PREEMPTED = "its worker was short of memory"
IDLE_SECONDS = 5
# A peak may pass, or the idle guests' page cache may be enough.
HELD_SECONDS = 2


class Preempted(StrEnum):
    """What it was doing. A busy one is resumed when there is room, and the others by a call."""

    BUSY = auto()
    IDLE = auto()
    PAUSED = auto()


class Relief(NamedTuple):
    warm_ids: list[str]
    sandboxes: list[tuple[VmRecord, Preempted]]


def relief(
    shortfall_mib: int,
    vms: Sequence[MachineStatus],
    records: Sequence[VmRecord],
    warm_ids: Collection[str],
    leaving: Collection[str] = (),
) -> Relief:
    """Warm VMs, then the sandboxes idle longest, then, if any is held, the largest busy ones.

    `leaving` are those that are being suspended already. A busy sandbox comes last if it has a
    call that a suspend would fail.
    """
    by_vm = {(record.id, record.epoch): record for record in records}
    chosen, candidates = Relief([], []), []
    shortfall_mib -= sum(vm.memory_mib for vm in vms if vm.machine.sandbox_id in leaving)
    for vm in vms:
        name, record = vm.machine.sandbox_id, by_vm.get((vm.machine.sandbox_id, vm.machine.epoch))
        if name in warm_ids and not record and shortfall_mib > 0:
            chosen.warm_ids.append(name)
            shortfall_mib -= vm.memory_mib
        elif record and name not in leaving and _may_go(record, vm):
            candidates.append((vm, record, _doing(record, vm)))
    stuck = any(vm.held_seconds >= HELD_SECONDS for vm in vms)
    idle = [each for each in candidates if each[2] is not Preempted.BUSY]
    busy = [each for each in candidates if each[2] is Preempted.BUSY and stuck]
    idle.sort(key=lambda each: -each[0].idle_seconds)
    busy.sort(key=lambda each: (each[0].has_unresumable_call, -each[0].memory_mib))
    for vm, record, doing in (*idle, *busy):
        if shortfall_mib > 0:
            chosen.sandboxes.append((record, doing))
            shortfall_mib -= vm.memory_mib
    return chosen


def _may_go(record: VmRecord, vm: MachineStatus) -> bool:
    unsavable = vm.waits_for_store or vm.waits_for_disk or record.state_reason == WAITS_FOR_DISK
    awake = record.state in (State.RUNNING, State.PAUSED) and not has_ended(vm)
    return awake and not (record.busy or record.reserve_memory or unsavable)


def _doing(record: VmRecord, vm: MachineStatus) -> Preempted:
    if record.state is State.PAUSED:
        return Preempted.PAUSED
    idle = not vm.held_seconds and min(vm.idle_seconds, record.awake_seconds) >= IDLE_SECONDS
    return Preempted.IDLE if idle else Preempted.BUSY
