"""How each kind of work is done, and undone.

`forward` can be run again from the start at any point, by any scheduler. It raises an outage to be
run again, and any other error to have `undo` put the sandbox back as it was.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from caisson_lib.base.errors import CaissonError
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.model.states import Work
from caisson_scheduler.operations.steps import copy, create, delete, restore, save, sleep, update
from caisson_scheduler.operations.steps.run import Run


@dataclass(frozen=True)
class Steps:
    forward: Callable[[Run], Awaitable[Sandbox]]
    undo: Callable[[Run, CaissonError], Awaitable[CaissonError]] = Run.fail
    # It makes sandboxes, which no one would know of if it were finished without its caller.
    needs_caller: bool = False


STEPS = {
    Work.RECORD: Steps(lambda run: run.succeed(run.sandbox)),
    Work.CREATE: Steps(create.create, create.undo_create, needs_caller=True),
    Work.PAUSE: Steps(sleep.pause),
    Work.UNPAUSE: Steps(sleep.unpause),
    Work.SUSPEND: Steps(sleep.suspend),
    Work.RESTORE: Steps(restore.restore, restore.undo_restore),
    Work.SAVE: Steps(save.save),
    Work.SNAPSHOT: Steps(copy.snapshot),
    Work.FORK: Steps(copy.fork, copy.undo_fork, needs_caller=True),
    Work.UPDATE: Steps(update.update, update.undo_update),
    Work.DELETE: Steps(delete.delete),
}
