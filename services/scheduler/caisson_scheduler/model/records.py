"""The records of sandboxes and snapshots, and how the public API shows them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from caisson_proto.api.v1 import sandbox_pb2, snapshot_pb2
from caisson_proto.api.v1.policy_pb2 import Policy
from caisson_proto.vault.v1.grant_pb2 import Grant
from caisson_scheduler.model.checkpoints import Checkpoint
from caisson_scheduler.model.drift import HELD, WAITS_FOR_STORE
from caisson_scheduler.model.ingress import Ingress
from caisson_scheduler.model.mounts import Mount
from caisson_scheduler.model.preemption import Preempted
from caisson_scheduler.model.shape import Shape
from caisson_scheduler.model.states import State, Verb
from caisson_scheduler.model.timers import Timers
from caisson_scheduler.model.timestamps import EPOCH, timestamp

# Sealed, by `keys.record_cipher`. One that is empty, or from an earlier release, is plain.
StoredEnv = str | dict[str, str]


def public_state(state: State) -> sandbox_pb2.SandboxState.ValueType:
    return sandbox_pb2.SandboxState.Value(f"SANDBOX_STATE_{state.name}")


class StoredOperation(NamedTuple):
    id: str
    verb: Verb
    # The fields of the verb's record, in `operations/`, that differ from their defaults.
    fields: dict[str, Any]


@dataclass(frozen=True)
class Sandbox:
    id: str
    scope: str
    template: str
    shape: Shape
    labels: Mapping[str, str]
    env: StoredEnv
    policy: Policy
    secrets: tuple[str, ...]
    grant: Grant
    # The vault may hold a grant for it. One with no policy and no secret needs none.
    in_vault: bool
    timers: Timers
    ingress: Ingress = field(default_factory=Ingress)
    mounts: tuple[Mount, ...] = ()
    parent_id: str = ""
    from_pool: bool = False
    reserve_memory: bool = False
    state: State = State.STARTING
    state_reason: str = ""
    # Where its VM is, or a lost one's disks.
    worker_id: str | None = None
    last_worker_id: str = ""
    driver: str = ""
    emulated: bool = False
    epoch: int = 1
    # The store object that it is suspended in, or was last restored from.
    object_id: str | None = None
    wake_after_start: bool = False
    # It is suspended for want of memory, by no wish of its owner's. `wake_after_start` is set too.
    preempted: Preempted | None = None
    deadline: datetime | None = None
    # When its lifetime was set, if not at its creation.
    lifetime_start: datetime | None = None
    lease_seconds: int = 0
    checkpoint_seconds: int = 0
    operation: StoredOperation | None = None
    # Rises when an operation begins or changes hands. A write with an older one does nothing.
    version: int = 1
    # Filled in by the database.
    create_time: datetime = EPOCH
    update_time: datetime = EPOCH
    position: int = 0
    address: str = ""
    last_snapshot_id: str = ""
    template_name: str = ""
    checkpoint: Checkpoint | None = None

    @property
    def end_time(self) -> datetime | None:
        return self.timers.end(self.lifetime_start or self.create_time)

    @property
    def timed_as(self) -> State:
        """The timeout of a preempted sandbox runs on, and its retention does not begin."""
        return State.RUNNING if self.preempted else self.state

    @property
    def uses_recordings(self) -> bool:
        return bool(self.policy.record or self.policy.replay)

    @property
    def recovering(self) -> bool:
        return bool(self.state is State.LOST and self.checkpoint and self.checkpoint.recovering)

    def is_checkpointed(self, now: datetime) -> bool:
        """Whether what it stores, or starts from, becomes its checkpoint."""
        old_enough = now - self.create_time >= timedelta(seconds=self.checkpoint_seconds)
        return self.checkpoint_seconds > 0 and (old_enough or self.checkpoint is not None)

    def to_proto(self) -> sandbox_pb2.Sandbox:
        return sandbox_pb2.Sandbox(
            id=self.id,
            scope=self.scope,
            state=public_state(self.state),
            state_reason=self.state_reason,
            template=self.template,
            template_name=self.template_name or self.template,
            shape=self.shape.to_proto(),
            labels=self.labels,
            policy=self.grant.policy,
            secrets=self.secrets,
            timers=self.timers.to_proto(self.checkpoint_seconds),
            ingress=self.ingress.to_proto(),
            volumes=[mount.to_proto() for mount in self.mounts],
            worker_id=self.worker_id or "",
            driver=self.driver,
            emulated=self.emulated,
            parent_id=self.parent_id,
            last_snapshot_id=self.last_snapshot_id,
            from_pool=self.from_pool,
            create_time=timestamp(self.create_time),
            update_time=timestamp(self.update_time),
            deadline=timestamp(self.deadline) if self.deadline else None,
            end_time=timestamp(self.end_time) if self.end_time else None,
            lease_seconds=self.lease_seconds,
            checkpoint_time=timestamp(self.checkpoint.time) if self.checkpoint else None,
            recovering=self.recovering,
            reserve_memory=self.reserve_memory,
            preempted=self.preempted in (Preempted.BUSY, Preempted.IDLE),
            held=self.state is State.RUNNING and self.state_reason == HELD,
            waits_for_store=self.state_reason.startswith(WAITS_FOR_STORE),
        )


@dataclass(frozen=True)
class Snapshot:
    id: str
    name: str
    scope: str
    sandbox_id: str
    template: str
    shape: Shape
    env: StoredEnv
    placeholders: Mapping[str, str]
    mounts: tuple[Mount, ...]
    object_id: str
    stored_bytes: int
    create_time: datetime
    end_time: datetime | None
    salvaged: bool
    position: int

    def to_proto(self) -> snapshot_pb2.Snapshot:
        return snapshot_pb2.Snapshot(
            id=self.id,
            name=self.name,
            scope=self.scope,
            sandbox_id=self.sandbox_id,
            template=self.template,
            shape=self.shape.to_proto(),
            stored_bytes=self.stored_bytes,
            create_time=timestamp(self.create_time),
            end_time=timestamp(self.end_time) if self.end_time else None,
            salvaged=self.salvaged,
        )
