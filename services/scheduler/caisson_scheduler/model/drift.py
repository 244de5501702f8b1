"""Compares a worker's records with its VMs, and says what would close the difference.

The records must be read before the VMs are listed. A record that had no operation then was
complete, so its VM is in the list unless something happened since, which raised its version.
A VM with no record may only be new: it is an orphan if a later read finds none either.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from caisson_proto.vmm.v1 import machine_pb2
from caisson_proto.vmm.v1.machine_pb2 import MachineRef, MachineStatus
from caisson_scheduler.model.states import State, Verb
from caisson_scheduler.model.timers import Timers, idle_action

# The `state_reason` of a sandbox that is resumed as soon as its worker has room.
WAITS_FOR_DISK = "its worker's disk is nearly full; it goes on when there is room"
# How that of a running sandbox begins while its guest waits for data.
WAITS_FOR_STORE = "it waits for the snapshot store: "
# That of a running sandbox whose CPUs are stopped for want of memory.
HELD = "it is held until its worker has memory free"
_MAX_CAUSE_CHARS = 400

_CONTRARY = {
    State.RUNNING: machine_pb2.MACHINE_STATE_PAUSED,
    State.PAUSED: machine_pb2.MACHINE_STATE_RUNNING,
}


@dataclass(frozen=True)
class VmRecord:
    """What a sandbox's record says of its VM."""

    id: str
    epoch: int
    version: int
    state: State
    busy: bool
    timers: Timers
    # Time since it was last started or woken, which counts as use.
    awake_seconds: float
    state_reason: str = ""
    reserve_memory: bool = False


def wait_of(state_reason: str) -> str:
    """What a running sandbox waits for, as its events name it. Empty if it does not wait."""
    if state_reason.startswith(WAITS_FOR_STORE):
        return "store"
    return "memory" if state_reason == HELD else ""


def _wait_reason(status: MachineStatus) -> str:
    if status.waits_for_store:
        return WAITS_FOR_STORE + status.waits_for_store[:_MAX_CAUSE_CHARS]
    return HELD if status.held_seconds else ""


@dataclass(frozen=True)
class Repair:
    record: VmRecord
    verb: Verb
    reason: str = ""
    min_idle_seconds: int = 0


def has_ended(status: MachineStatus) -> bool:
    return status.state == machine_pb2.MACHINE_STATE_LOST


def contradicts(status: MachineStatus, state: State) -> bool:
    return status.state == _CONTRARY.get(state) and not status.waits_for_disk


def loss_reason(status: MachineStatus | None) -> str:
    if status is None:
        return "its worker no longer has its VM"
    return status.lost_reason or "its VM ended"


def repairs(records: Sequence[VmRecord], vms: Sequence[MachineStatus]) -> list[Repair]:
    found = {(status.machine.sandbox_id, status.machine.epoch): status for status in vms}
    needed = []
    for record in records:
        if record.busy or record.state not in _CONTRARY:
            continue
        status = found.get((record.id, record.epoch))
        if status is None or has_ended(status):
            needed.append(Repair(record, Verb.LOSE, loss_reason(status)))
        elif status.waits_for_disk:
            if record.state is State.RUNNING:
                needed.append(Repair(record, Verb.PAUSE, WAITS_FOR_DISK))
        elif record.state is State.PAUSED and record.state_reason == WAITS_FOR_DISK:
            needed.append(Repair(record, Verb.RESUME, "its worker's disk has room again"))
        elif contradicts(status, record.state):
            needed.append(Repair(record, Verb.ALIGN))
        elif record.state is State.PAUSED and status.awaited and not record.timers.manual_wake:
            needed.append(Repair(record, Verb.RESUME, "it was woken by a call"))
        elif record.state is State.RUNNING and (
            _wait_reason(status) or wait_of(record.state_reason)
        ):
            continue  # It is not idle, however little it does.
        elif due := idle_action(
            record.state, record.timers, min(status.idle_seconds, record.awake_seconds)
        ):
            needed.append(Repair(record, due.verb, due.reason, due.min_idle_seconds))
    return needed


def waits(records: Sequence[VmRecord], vms: Sequence[MachineStatus]) -> list[tuple[VmRecord, str]]:
    """The running sandboxes that have begun or ceased to wait, each with its new `state_reason`."""
    found = {(status.machine.sandbox_id, status.machine.epoch): status for status in vms}
    changed = []
    for record in records:
        status = found.get((record.id, record.epoch))
        if record.busy or record.state is not State.RUNNING or not status or has_ended(status):
            continue
        reason, before = _wait_reason(status), wait_of(record.state_reason)
        if wait_of(reason) != before:
            # One wait ends before another begins.
            changed.append((record, "" if before else reason))
    return changed


def orphans(
    records: Sequence[VmRecord], warm_ids: Sequence[str], vms: Sequence[MachineStatus]
) -> list[MachineRef]:
    spared = {*warm_ids, *(record.id for record in records if record.busy)}
    recorded = {(record.id, record.epoch) for record in records}
    # A start that failed may have left a lost sandbox's disks with either of its two VMs.
    lost = {record.id: record.epoch for record in records if record.state is State.LOST}
    return [
        ref
        for ref in (status.machine for status in vms)
        if ref.sandbox_id not in spared
        and (ref.sandbox_id, ref.epoch) not in recorded
        and ref.epoch >= lost.get(ref.sandbox_id, 0)
    ]
