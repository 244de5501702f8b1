"""Recover: gives a lost sandbox a new VM from its checkpoint.

The lost VM's disks are newer than the checkpoint, and go when the new VM runs. So they are first
kept as a snapshot, and if that fails while their worker has them, the sandbox stays lost.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.failpoints import failpoint
from caisson_lib.database import Connection
from caisson_scheduler.db import checkpoints, events, objects, sandboxes, snapshots
from caisson_scheduler.engine.operation import OperationContext
from caisson_scheduler.model import checkpoints as rules
from caisson_scheduler.model.ids import new_id
from caisson_scheduler.model.mounts import Mount
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.model.states import State, Transition, Verb, lost
from caisson_scheduler.operations.restore import Restore


@dataclass(kw_only=True)
class Recover(Restore):
    verb = Verb.RECOVER
    # It may be tried many times, so `note_failure` makes the event.
    fails_quietly: ClassVar[bool] = True
    # The volumes that it takes from their newest revisions.
    extra_mounts: tuple[Mount, ...] = ()
    paused: bool = False
    work_lost: str = ""
    # The object and the snapshot that keep the lost VM's disks.
    salvage_object_id: str = ""
    salvage_id: str = ""

    async def prepare(self, context: OperationContext, connection: Connection) -> list[str]:
        sandbox, checkpoint = context.sandbox, context.sandbox.checkpoint
        if not (checkpoint and checkpoint.recovering):
            raise lost(sandbox.id, sandbox.state_reason)
        self.object_id, self.paused = checkpoint.object_id, checkpoint.paused
        self.extra_mounts, self.cold = rules.volumes_in_recovery(checkpoint, sandbox.mounts)
        self.work_lost, self.salvage_id = rules.work_lost(checkpoint), checkpoint.salvage_id
        self.stored = bool(self.salvage_id)
        return await super().prepare(context, connection)

    def transition(self, before: State) -> Transition:
        usual = super().transition(before)
        return usual._replace(to=State.PAUSED) if self.paused else usual

    async def run(self, context: OperationContext) -> Sandbox:
        await failpoint("scheduler.recover.begun")
        if not self.stored:
            await self._salvage(context)
        await failpoint("scheduler.recover.salvaged")
        async with self._starting(context) as sandbox:
            await context.vmm.start(sandbox, self.object_id, self.extra_mounts, self.cold)
        if self.paused:
            await context.vmm.pause(sandbox)
        await self._note_rewind(context)
        outcome = replace(sandbox, object_id=self.object_id)
        return await self._succeed(context, outcome, self.extra_mounts, self._detail())

    async def _salvage(self, context: OperationContext) -> None:
        before = await self._on_previous_worker(context)
        if not self.salvage_object_id:
            self.salvage_object_id = new_id()
            await context.name_objects([self.salvage_object_id])
        await failpoint("scheduler.recover.named")
        try:
            done = await context.vmm.snapshot(before, self.salvage_object_id, leave_paused=True)
        except CaissonError as error:
            if error.reason != Reason.NOT_RESIDENT:
                raise
        else:
            self.salvage_id = new_id()
        await failpoint("scheduler.recover.stored")
        self.stored = True
        async with context.advance() as connection:
            if self.salvage_id:
                await objects.describe(
                    connection, self.salvage_object_id, done.stored_bytes, before.mounts
                )
                await snapshots.insert_salvage(
                    connection, before, self.salvage_id, self.salvage_object_id
                )
                await checkpoints.note_salvage(connection, before.id, self.salvage_id)

    def _detail(self) -> str:
        notes = [self.work_lost]
        if self.cold:
            notes.append("it was booted from the checkpoint's disk, so its processes are gone")
        notes += [f"volume {mount.volume!r} is as last saved" for mount in self.extra_mounts]
        if self.salvage_id:
            notes.append(f"its disks as they were when it was lost are snapshot {self.salvage_id}")
        else:
            notes.append("its newer disks were out of reach, and are given up")
        return "; ".join(notes)


async def note_failure(connection: Connection, sandbox: Sandbox, error: CaissonError) -> None:
    """Decides whether to try again, in a transaction. Only the first and the last are events."""
    checkpoint = sandbox.checkpoint
    if not (checkpoint and checkpoint.recovering) or sandbox.operation:
        return
    await sandboxes.lock_unchanged(connection, sandbox)
    faults = rules.faults_after(checkpoint, error)
    if faults >= rules.MAX_FAULTS:
        await checkpoints.give_up(connection, sandbox.id)
        reason = rules.noted(sandbox.state_reason, f"Its recovery failed: {error.message}")
        await sandboxes.explain(connection, sandbox, reason)
        await events.note(connection, sandbox.id, "recover_failed", error.message)
        return
    await checkpoints.note_faults(connection, sandbox.id, faults)
    wait = rules.retry_seconds(checkpoint.failures)
    await checkpoints.postpone(connection, sandbox.id, wait, counts=True)
    if not checkpoint.failures:
        await events.note(connection, sandbox.id, "recover_delayed", error.message)
