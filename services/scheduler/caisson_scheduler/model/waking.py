"""Whether a call for a sandbox's guest can go ahead, or may wake it."""

from caisson_lib.base.errors import CaissonError, Reason
from caisson_scheduler.model.drift import WAITS_FOR_DISK
from caisson_scheduler.model.preemption import Preempted
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.model.states import State, Verb


def takes_commands(sandbox: Sandbox) -> bool:
    """Whether it runs, and will run on in the same VM. A snapshot only delays the guest."""
    operation = sandbox.operation
    return sandbox.state is State.RUNNING and (
        operation is None or operation.verb in (Verb.UPDATE, Verb.SNAPSHOT, Verb.FORK)
    )


def check_wakes(sandbox: Sandbox) -> None:
    meant_to_run = sandbox.wake_after_start and sandbox.preempted is not Preempted.PAUSED
    asleep = sandbox.state in (State.PAUSED, State.SUSPENDED) and not meant_to_run
    if asleep and sandbox.timers.manual_wake and sandbox.state_reason != WAITS_FOR_DISK:
        raise CaissonError(
            Reason.WRONG_STATE,
            f"Sandbox {sandbox.id} is {sandbox.state}, and is set not to wake by itself. "
            "Resume it first.",
        )
