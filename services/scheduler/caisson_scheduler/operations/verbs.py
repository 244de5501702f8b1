"""The record of each verb, by the tag that is stored with it."""

from caisson_scheduler.engine.operation import Operation
from caisson_scheduler.model.states import Verb
from caisson_scheduler.operations.create import Create
from caisson_scheduler.operations.delete import Delete
from caisson_scheduler.operations.fork import Fork
from caisson_scheduler.operations.pause import Pause
from caisson_scheduler.operations.recover import Recover
from caisson_scheduler.operations.repair import MarkLost, SyncPauseState
from caisson_scheduler.operations.resize import Resize
from caisson_scheduler.operations.resume import ColdResume, Resume
from caisson_scheduler.operations.rollback import Rollback
from caisson_scheduler.operations.save_volume import SaveVolume
from caisson_scheduler.operations.snapshot import TakeSnapshot
from caisson_scheduler.operations.suspend import Suspend
from caisson_scheduler.operations.update import Update

_RECORDS = (
    *(Create, Pause, Suspend, Resume, ColdResume, Rollback, Recover, Resize),
    *(SaveVolume, TakeSnapshot, Fork, Update, Delete, MarkLost, SyncPauseState),
)
VERBS: dict[Verb, type[Operation]] = {record.verb: record for record in _RECORDS}
