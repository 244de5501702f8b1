"""The transition table: what each verb does to a sandbox in each state.

A sandbox has one state and at most one operation under way. The state changes only when the
operation ends, so whoever reads it sees the old state or the new one. Calls queue behind the
operation, and are then checked against the state that it left.
"""

from enum import StrEnum, auto
from typing import NamedTuple

from caisson_lib.base.errors import CaissonError, Reason


class State(StrEnum):
    STARTING = auto()
    RUNNING = auto()
    PAUSED = auto()
    SUSPENDED = auto()
    LOST = auto()
    DELETED = auto()


class Verb(StrEnum):
    CREATE = auto()
    PAUSE = auto()
    SUSPEND = auto()
    RESUME = auto()
    COLD_RESUME = auto()
    # Stores a volume that it writes.
    SAVE = auto()
    SNAPSHOT = auto()
    FORK = auto()
    ROLLBACK = auto()
    RESIZE = auto()
    UPDATE = auto()
    DELETE = auto()
    # The reconciler's own: the VM is gone, or it is paused when it should run or the reverse.
    LOSE = auto()
    ALIGN = auto()
    # Brings a lost sandbox back from its checkpoint.
    RECOVER = auto()


class Transition(NamedTuple):
    to: State
    event: str = ""
    # The sandbox is already as asked, so no operation is recorded.
    noop: bool = False


TABLE: dict[State, dict[Verb, Transition]] = {
    State.STARTING: {
        Verb.CREATE: Transition(State.RUNNING, "created"),
    },
    State.RUNNING: {
        Verb.PAUSE: Transition(State.PAUSED, "paused"),
        Verb.SUSPEND: Transition(State.SUSPENDED, "suspended"),
        Verb.RESUME: Transition(State.RUNNING, noop=True),
        Verb.SAVE: Transition(State.RUNNING),
        Verb.SNAPSHOT: Transition(State.RUNNING, "snapshotted"),
        Verb.FORK: Transition(State.RUNNING, "forked"),
        Verb.ROLLBACK: Transition(State.RUNNING, "rolled_back"),
        Verb.RESIZE: Transition(State.RUNNING, "resized"),
        Verb.UPDATE: Transition(State.RUNNING, "updated"),
        Verb.DELETE: Transition(State.DELETED, "deleted"),
        Verb.LOSE: Transition(State.LOST, "lost"),
        Verb.ALIGN: Transition(State.RUNNING),
        Verb.RECOVER: Transition(State.RUNNING, noop=True),
    },
    State.PAUSED: {
        Verb.PAUSE: Transition(State.PAUSED, noop=True),
        Verb.SUSPEND: Transition(State.SUSPENDED, "suspended"),
        Verb.RESUME: Transition(State.RUNNING, "resumed"),
        Verb.SAVE: Transition(State.PAUSED),
        Verb.SNAPSHOT: Transition(State.PAUSED, "snapshotted"),
        Verb.FORK: Transition(State.PAUSED, "forked"),
        Verb.ROLLBACK: Transition(State.RUNNING, "rolled_back"),
        Verb.RESIZE: Transition(State.RUNNING, "resized"),
        Verb.UPDATE: Transition(State.PAUSED, "updated"),
        Verb.DELETE: Transition(State.DELETED, "deleted"),
        Verb.LOSE: Transition(State.LOST, "lost"),
        Verb.ALIGN: Transition(State.PAUSED),
        Verb.RECOVER: Transition(State.PAUSED, noop=True),
    },
    State.SUSPENDED: {
        Verb.SUSPEND: Transition(State.SUSPENDED, noop=True),
        Verb.RESUME: Transition(State.RUNNING, "resumed"),
        Verb.COLD_RESUME: Transition(State.RUNNING, "cold_resumed"),
        Verb.SAVE: Transition(State.SUSPENDED),
        Verb.SNAPSHOT: Transition(State.SUSPENDED, "snapshotted"),
        Verb.FORK: Transition(State.SUSPENDED, "forked"),
        Verb.ROLLBACK: Transition(State.RUNNING, "rolled_back"),
        Verb.RESIZE: Transition(State.RUNNING, "resized"),
        Verb.UPDATE: Transition(State.SUSPENDED, "updated"),
        Verb.RECOVER: Transition(State.SUSPENDED, noop=True),
        Verb.DELETE: Transition(State.DELETED, "deleted"),
    },
    State.LOST: {
        Verb.COLD_RESUME: Transition(State.RUNNING, "cold_resumed"),
        Verb.ROLLBACK: Transition(State.RUNNING, "rolled_back"),
        Verb.RESIZE: Transition(State.RUNNING, "resized"),
        Verb.RECOVER: Transition(State.RUNNING, "recovered"),
        Verb.UPDATE: Transition(State.LOST, "updated"),
        Verb.DELETE: Transition(State.DELETED, "deleted"),
    },
    State.DELETED: {
        Verb.DELETE: Transition(State.DELETED, noop=True),
    },
}

# States in which a sandbox has a VM, and counts against its worker.
RESIDENT = frozenset({State.STARTING, State.RUNNING, State.PAUSED})


def decide(sandbox_id: str, state: State, verb: Verb, state_reason: str = "") -> Transition:
    if transition := TABLE[state].get(verb):
        return transition
    why = f" ({state_reason.rstrip('.')})" if state_reason else ""
    if state is State.DELETED:
        raise CaissonError(Reason.SANDBOX_NOT_FOUND, f"Sandbox {sandbox_id} was deleted{why}.")
    if state is State.LOST:
        raise lost(sandbox_id, state_reason)
    if verb is Verb.COLD_RESUME:
        fix = "Only a suspended or lost sandbox can be resumed cold. Suspend it first."
    else:
        fix = f"It must be running for a {verb}."
    raise CaissonError(Reason.WRONG_STATE, f"Sandbox {sandbox_id} is {state}. {fix}")


def lost(sandbox_id: str, state_reason: str) -> CaissonError:
    return CaissonError(
        Reason.SANDBOX_LOST,
        f"Sandbox {sandbox_id} is lost: {state_reason.rstrip('.')}. Boot what is left of its disk "
        f"with `caisson resume --cold {sandbox_id}`, roll it back to a snapshot, or delete it.",
    )


def disks_gone(sandbox_id: str, worker_lost: bool = False) -> CaissonError:
    away = "has its disk, and is lost or was removed. If it returns, try again"
    return CaissonError(
        Reason.SANDBOX_LOST,
        f"The worker of sandbox {sandbox_id} {away if worker_lost else 'no longer has its disk'}. "
        "Roll it back to a snapshot, or delete it.",
    )
