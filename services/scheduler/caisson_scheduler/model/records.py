"""What the database holds, and how the public API shows it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import cast

from google.protobuf.timestamp_pb2 import Timestamp

from caisson_proto.api.v1 import sandbox_pb2, snapshot_pb2, volume_pb2
from caisson_proto.api.v1.policy_pb2 import Policy
from caisson_proto.vault.v1.grant_pb2 import Grant
from caisson_scheduler.model.ingress import Ingress
from caisson_scheduler.model.shape import Size
from caisson_scheduler.model.states import Action, State
from caisson_scheduler.model.timers import Timers


def now() -> datetime:
    return datetime.now(UTC)


def timestamp(time: datetime) -> Timestamp:
    message = Timestamp()
    message.FromDatetime(time)
    return message


def public_state(state: State) -> sandbox_pb2.SandboxState.ValueType:
    return sandbox_pb2.SandboxState.Value(f"SANDBOX_STATE_{state.name}")


@dataclass(frozen=True)
class Mount:
    volume: str
    volume_id: str
    revision_id: str
    path: str
    read_only: bool
    # The sandbox has a copy of its own, and is not attached to the volume.
    private_copy: bool = False
    size_mib: int = 0
    # No rollback goes back past this revision. Empty while it is `revision_id`.
    base_revision_id: str = ""

    def to_proto(self) -> sandbox_pb2.VolumeMount:
        return sandbox_pb2.VolumeMount(
            volume=self.volume,
            path=self.path,
            read_only=self.read_only,
            private_copy=self.private_copy,
        )


@dataclass(frozen=True)
class Operation:
    """All that another scheduler needs to finish or undo the work. Stored as JSON."""

    id: str
    action: Action
    # Why it happens, if no call asked for it.
    reason: str = ""
    # For an idle timer: give up if the sandbox was used more lately than this.
    min_idle_seconds: int = 0
    # The epoch of the VM that it starts, and where the sandbox was before it was placed.
    epoch: int = 0
    previous_worker_id: str | None = None
    # The store object that it reads or writes, and the volume revisions that it writes, by path.
    image_id: str = ""
    revisions: Mapping[str, str] = field(default_factory=dict)
    # What workers call the template that a create starts from, if it is a built one.
    template_key: str = ""
    # Volumes that the image lacks, and the placeholders that are in its memory.
    extra_mounts: tuple[Mount, ...] = ()
    placeholders: Mapping[str, str] = field(default_factory=dict)
    # Boot from the image's disks, whatever else it holds.
    cold: bool = False
    # The image is in the store.
    stored: bool = False
    # The guest was dead or silent when its volumes were stored.
    unflushed: bool = False
    snapshot_id: str = ""
    snapshot_name: str = ""
    moves_name: bool = False
    temporary: bool = False
    disks_only: bool = False
    discards_volume_changes: bool = False
    fork_ids: tuple[str, ...] = ()
    # An update's values. The policy is a serialised `Policy`, in hex.
    policy: str | None = None
    timers: Timers | None = None
    deadline: datetime | None = None
    lifetime_start: datetime | None = None
    # For a create. It is here so that no fork inherits it.
    lease_seconds: int = 0
    # For a resume: its timeout, if it has one, is at least this.
    least_timeout: int = 0
    ingress: Ingress | None = None
    wake_after_start: bool = False


@dataclass(frozen=True)
class Sandbox:
    id: str
    scope: str
    template: str
    size: Size
    labels: Mapping[str, str]
    env: Mapping[str, str]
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
    state: State = State.STARTING
    state_reason: str = ""
    # Where its VM is, or a lost one's disks.
    worker_id: str | None = None
    last_worker_id: str = ""
    driver: str = ""
    emulated: bool = False
    epoch: int = 1
    # The store object that it is suspended in, or was last restored from.
    image_id: str | None = None
    wake_after_start: bool = False
    deadline: datetime | None = None
    # When its lifetime was set, if not at its creation.
    lifetime_start: datetime | None = None
    operation: Operation | None = None
    # Rises when an operation begins or changes hands. A write from an earlier turn does nothing.
    turn: int = 1
    create_time: datetime = field(default_factory=now)
    update_time: datetime = field(default_factory=now)
    # Filled in by the database.
    position: int = 0
    address: str = ""
    lease_seconds: int = 0
    last_snapshot_id: str = ""
    template_name: str = ""

    @property
    def under_way(self) -> Operation:
        return cast(Operation, self.operation)

    @property
    def end_time(self) -> datetime | None:
        return self.timers.end(self.lifetime_start or self.create_time)

    @property
    def template_key(self) -> str:
        """Known only while it is being created."""
        return (self.operation and self.operation.template_key) or self.template

    def to_proto(self) -> sandbox_pb2.Sandbox:
        return sandbox_pb2.Sandbox(
            id=self.id,
            scope=self.scope,
            state=public_state(self.state),
            state_reason=self.state_reason,
            template=self.template,
            template_name=self.template_name or self.template,
            shape=self.size.to_proto(),
            labels=self.labels,
            policy=self.grant.policy,
            secrets=self.secrets,
            timers=self.timers.to_proto(),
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
        )


@dataclass(frozen=True)
class Snapshot:
    id: str
    name: str
    scope: str
    sandbox_id: str
    template: str
    size: Size
    env: Mapping[str, str]
    placeholders: Mapping[str, str]
    mounts: tuple[Mount, ...]
    image_id: str
    stored_bytes: int
    create_time: datetime
    position: int

    def to_proto(self) -> snapshot_pb2.Snapshot:
        return snapshot_pb2.Snapshot(
            id=self.id,
            name=self.name,
            scope=self.scope,
            sandbox_id=self.sandbox_id,
            template=self.template,
            shape=self.size.to_proto(),
            stored_bytes=self.stored_bytes,
            create_time=timestamp(self.create_time),
        )


@dataclass(frozen=True)
class Volume:
    id: str
    name: str
    scope: str
    size_mib: int
    revision_id: str
    writer_id: str
    reader_ids: list[str]
    rewinds: int
    create_time: datetime
    position: int

    def to_proto(self) -> volume_pb2.Volume:
        return volume_pb2.Volume(
            id=self.id,
            name=self.name,
            scope=self.scope,
            size_mib=self.size_mib,
            writer_id=self.writer_id,
            reader_ids=self.reader_ids,
            revision=self.revision_id,
            rewinds=self.rewinds,
            create_time=timestamp(self.create_time),
        )
