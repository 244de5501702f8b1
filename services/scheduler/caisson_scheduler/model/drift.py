"""Compares a worker's records with its machines, and says what would close the difference.

The records must be read before the machines are listed. A record that had no operation then was
complete, so its machine is in the list unless something happened since, which raised its turn.
A machine with no record may only be new: it is a stray if a later read finds none either.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from caisson_proto.vmm.v1 import machine_pb2
from caisson_proto.vmm.v1.machine_pb2 import MachineRef, MachineStatus
from caisson_scheduler.model.states import Action, State
from caisson_scheduler.model.timers import Timers, idle_action

# The `state_reason` of a sandbox that is resumed as soon as its worker has room.
WAITS_FOR_DISK = "its worker's disk is nearly full; it goes on when there is room"

_CONTRARY = {
    State.RUNNING: machine_pb2.MACHINE_STATE_PAUSED,
    State.PAUSED: machine_pb2.MACHINE_STATE_RUNNING,
}


@dataclass(frozen=True)
class Claim:
    """A record's view of one machine."""

    id: str
    epoch: int
    turn: int
    state: State
    busy: bool
    timers: Timers
    # Time since it was last started or woken, which counts as use.
    awake_seconds: float
    state_reason: str = ""


@dataclass(frozen=True)
class Repair:
    claim: Claim
    action: Action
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


def repairs(claims: Sequence[Claim], machines: Sequence[MachineStatus]) -> list[Repair]:
    found = {(status.machine.sandbox_id, status.machine.epoch): status for status in machines}
    needed = []
    for claim in claims:
        if claim.busy or claim.state not in _CONTRARY:
            continue
        status = found.get((claim.id, claim.epoch))
        if status is None or has_ended(status):
            needed.append(Repair(claim, Action.LOSE, loss_reason(status)))
        elif status.waits_for_disk:
            if claim.state is State.RUNNING:
                needed.append(Repair(claim, Action.PAUSE, WAITS_FOR_DISK))
        elif claim.state is State.PAUSED and claim.state_reason == WAITS_FOR_DISK:
            needed.append(Repair(claim, Action.RESUME, "its worker's disk has room again"))
        elif contradicts(status, claim.state):
            needed.append(Repair(claim, Action.ALIGN))
        elif claim.state is State.PAUSED and status.awaited and not claim.timers.manual_wake:
            needed.append(Repair(claim, Action.RESUME, "it was woken by a call"))
        elif due := idle_action(
            claim.state, claim.timers, min(status.idle_seconds, claim.awake_seconds)
        ):
            reason = f"it was idle for {due.after_seconds} s"
            needed.append(Repair(claim, due.action, reason, due.after_seconds))
    return needed


def strays(
    claims: Sequence[Claim], warm_ids: Sequence[str], machines: Sequence[MachineStatus]
) -> list[MachineRef]:
    spared = {*warm_ids, *(claim.id for claim in claims if claim.busy)}
    claimed = {(claim.id, claim.epoch) for claim in claims}
    # A start that failed may have left a lost sandbox's disks with either of its two machines.
    lost = {claim.id: claim.epoch for claim in claims if claim.state is State.LOST}
    return [
        ref
        for ref in (status.machine for status in machines)
        if ref.sandbox_id not in spared
        and (ref.sandbox_id, ref.epoch) not in claimed
        and ref.epoch >= lost.get(ref.sandbox_id, 0)
    ]
