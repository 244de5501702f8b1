"""The transition table: what each call does to a sandbox in each state.

A sandbox has one state and at most one operation under way. The state changes only when the
operation ends, so whoever reads it sees the old state or the new one. Calls queue behind the
operation, and are then judged against the state that it left.
"""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from caisson_lib.base.errors import CaissonError, Reason


class State(StrEnum):
    STARTING = auto()
    RUNNING = auto()
    PAUSED = auto()
    SUSPENDED = auto()
    LOST = auto()
    DELETED = auto()


class Action(StrEnum):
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
    UPDATE = auto()
    DELETE = auto()
    # The reconciler's own: the VM is gone, or it is paused when it should run or the reverse.
    LOSE = auto()
    ALIGN = auto()


class Work(Enum):
    """The steps that carry a move out."""

    NOTHING = auto()
    RECORD = auto()
    CREATE = auto()
    PAUSE = auto()
    UNPAUSE = auto()
    SUSPEND = auto()
    RESTORE = auto()
    SAVE = auto()
    SNAPSHOT = auto()
    FORK = auto()
    UPDATE = auto()
    DELETE = auto()


@dataclass(frozen=True)
class Move:
    work: Work
    to: State
    event: str = ""


TABLE: dict[State, dict[Action, Move]] = {
    State.STARTING: {
        Action.CREATE: Move(Work.CREATE, State.RUNNING, "created"),
    },
    State.RUNNING: {
        Action.PAUSE: Move(Work.PAUSE, State.PAUSED, "paused"),
        Action.SUSPEND: Move(Work.SUSPEND, State.SUSPENDED, "suspended"),
        Action.RESUME: Move(Work.NOTHING, State.RUNNING),
        Action.SAVE: Move(Work.SAVE, State.RUNNING),
        Action.SNAPSHOT: Move(Work.SNAPSHOT, State.RUNNING, "snapshotted"),
        Action.FORK: Move(Work.FORK, State.RUNNING, "forked"),
        Action.ROLLBACK: Move(Work.RESTORE, State.RUNNING, "rolled_back"),
        Action.UPDATE: Move(Work.UPDATE, State.RUNNING, "updated"),
        Action.DELETE: Move(Work.DELETE, State.DELETED, "deleted"),
        Action.LOSE: Move(Work.RECORD, State.LOST, "lost"),
        Action.ALIGN: Move(Work.UNPAUSE, State.RUNNING),
    },
    State.PAUSED: {
        Action.PAUSE: Move(Work.NOTHING, State.PAUSED),
        Action.SUSPEND: Move(Work.SUSPEND, State.SUSPENDED, "suspended"),
        Action.RESUME: Move(Work.UNPAUSE, State.RUNNING, "resumed"),
        Action.SAVE: Move(Work.SAVE, State.PAUSED),
        Action.SNAPSHOT: Move(Work.SNAPSHOT, State.PAUSED, "snapshotted"),
        Action.FORK: Move(Work.FORK, State.PAUSED, "forked"),
        Action.ROLLBACK: Move(Work.RESTORE, State.RUNNING, "rolled_back"),
        Action.UPDATE: Move(Work.UPDATE, State.PAUSED, "updated"),
        Action.DELETE: Move(Work.DELETE, State.DELETED, "deleted"),
        Action.LOSE: Move(Work.RECORD, State.LOST, "lost"),
        Action.ALIGN: Move(Work.PAUSE, State.PAUSED),
    },
    State.SUSPENDED: {
        Action.SUSPEND: Move(Work.NOTHING, State.SUSPENDED),
        Action.RESUME: Move(Work.RESTORE, State.RUNNING, "resumed"),
        Action.COLD_RESUME: Move(Work.RESTORE, State.RUNNING, "cold_resumed"),
        Action.SAVE: Move(Work.SAVE, State.SUSPENDED),
        Action.SNAPSHOT: Move(Work.SNAPSHOT, State.SUSPENDED, "snapshotted"),
        Action.FORK: Move(Work.FORK, State.SUSPENDED, "forked"),
        Action.ROLLBACK: Move(Work.RESTORE, State.RUNNING, "rolled_back"),
        Action.UPDATE: Move(Work.UPDATE, State.SUSPENDED, "updated"),
        Action.DELETE: Move(Work.DELETE, State.DELETED, "deleted"),
    },
    State.LOST: {
        Action.COLD_RESUME: Move(Work.RESTORE, State.RUNNING, "cold_resumed"),
        Action.ROLLBACK: Move(Work.RESTORE, State.RUNNING, "rolled_back"),
        Action.UPDATE: Move(Work.UPDATE, State.LOST, "updated"),
        Action.DELETE: Move(Work.DELETE, State.DELETED, "deleted"),
    },
    State.DELETED: {
        Action.DELETE: Move(Work.NOTHING, State.DELETED),
    },
}

# States in which a sandbox has a VM, and counts against its worker.
RESIDENT = frozenset({State.STARTING, State.RUNNING, State.PAUSED})


def decide(sandbox_id: str, state: State, action: Action, state_reason: str = "") -> Move:
    if move := TABLE[state].get(action):
        return move
    why = f" ({state_reason.rstrip('.')})" if state_reason else ""
    if state is State.DELETED:
        raise CaissonError(Reason.SANDBOX_NOT_FOUND, f"Sandbox {sandbox_id} was deleted{why}.")
    if state is State.LOST:
        raise lost(sandbox_id, state_reason)
    if action is Action.COLD_RESUME:
        fix = "Only a suspended or lost sandbox can be resumed cold. Suspend it first."
    else:
        fix = f"It must be running for a {action}."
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


def boots_own_disks(state: State, action: Action) -> bool:
    return state is State.LOST and action is Action.COLD_RESUME


def needs_room(state: State, move: Move) -> bool:
    return state not in RESIDENT and move.to in RESIDENT
