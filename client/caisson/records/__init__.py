"""What the SDK's calls return. Every record is a frozen dataclass."""

from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Literal, TypeAlias

from caisson_proto.api.v1.policy_pb2 import Policy

State: TypeAlias = Literal["starting", "running", "paused", "suspended", "lost", "deleted"]
FileType: TypeAlias = Literal["file", "folder", "symlink", "other"]
Change: TypeAlias = Literal["created", "written", "removed", "renamed", "attributes", "overflow"]


@dataclass(frozen=True, kw_only=True)
class Shape:
    cpus: int
    memory_mib: int
    disk_mib: int


@dataclass(frozen=True, kw_only=True)
class Timers:
    """Zero means that the timer is off."""

    idle_pause_seconds: int
    idle_suspend_seconds: int
    lifetime_seconds: int
    checkpoint_seconds: int


@dataclass(frozen=True, kw_only=True)
class Ingress:
    public: bool
    host_header: str


@dataclass(frozen=True, kw_only=True)
class PortAccess:
    url: str
    """The port's own origin."""
    token: str = field(repr=False)
    """Send it as `Caisson-Port-Token`. It opens every port, for as long as the sandbox lasts."""
    link: str = field(repr=False)
    """Opens this port alone, in a browser."""
    link_expire_time: datetime
    link_id: str


@dataclass(frozen=True, kw_only=True)
class Link:
    """The record of a link. It opens nothing."""

    id: str
    port: int
    key_id: str
    """The key that fetched it."""
    expire_time: datetime
    revoked: bool


@dataclass(frozen=True, kw_only=True)
class VolumeMount:
    volume: str
    path: str
    read_only: bool
    private_copy: bool
    """It has a copy of the volume from a fork or a snapshot, which ends with the sandbox."""


@dataclass(frozen=True, kw_only=True)
class SandboxInfo:
    id: str
    scope: str
    state: State
    state_reason: str
    recovering: bool
    """It is lost, and is about to come back from its checkpoint."""
    waits_for_store: bool
    """Its guest waits for data from the snapshot store. `state_reason` says why."""
    held: bool
    """It is running, but stopped until its worker has memory free. Its calls wait."""
    preempted: bool
    """It was suspended because its worker was short of memory, and wakes on its next call."""
    reserve_memory: bool
    template: str
    template_name: str
    """`template`, with an id replaced by its name."""
    shape: Shape
    labels: dict[str, str]
    policy: Policy
    secrets: list[str]
    timers: Timers
    end_time: datetime | None
    """When its lifetime is over."""
    lease_seconds: int
    """How long it lasts after each renewal of its lease. Zero if it has none."""
    ingress: Ingress
    volumes: list[VolumeMount]
    worker_id: str
    driver: str
    emulated: bool
    """The VM runs under software emulation, which is not a supported security boundary."""
    parent_id: str
    last_snapshot_id: str
    checkpoint_time: datetime | None
    """Its checkpoint has all that it did before this."""
    from_pool: bool
    create_time: datetime
    update_time: datetime


@dataclass(frozen=True, kw_only=True)
class Event:
    sequence: int
    """Pass it as `after` to go on from here."""
    time: datetime
    sandbox_id: str
    kind: str
    state: State
    detail: str


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    id: str
    name: str
    scope: str
    sandbox_id: str
    template: str
    shape: Shape
    stored_bytes: int
    create_time: datetime
    end_time: datetime | None
    """When it expires."""
    salvaged: bool
    """It holds the disks of a lost VM, which a recovery replaced. It always starts cold."""


@dataclass(frozen=True, kw_only=True)
class Volume:
    name: str
    scope: str
    size_mib: int
    writer_id: str
    reader_ids: list[str]
    create_time: datetime


@dataclass(frozen=True, kw_only=True)
class TemplateTag:
    name: str
    build_id: str
    shape: Shape
    update_time: datetime


@dataclass(frozen=True, kw_only=True)
class Template:
    """A built-in template has no id, scope, tags or time."""

    name: str
    description: str
    prepared_shapes: list[Shape]
    id: str
    scope: str
    shared: bool
    tags: list[TemplateTag]
    create_time: datetime | None


@dataclass(frozen=True, kw_only=True)
class Build:
    id: str
    template_id: str
    template: str
    scope: str
    state: Literal["waiting", "building", "ready", "failed", "unspecified"]
    tags: list[str]
    shape: Shape
    error: str
    failed_step: str
    create_time: datetime
    end_time: datetime | None


@dataclass(frozen=True, kw_only=True)
class BuildLogLine:
    time: datetime
    step: str
    text: str

    def __str__(self) -> str:
        return f"[{self.step}] {self.text}"


@dataclass(frozen=True, kw_only=True)
class Capacity:
    cpus: int
    memory_mib: int
    sandboxes: int
    disk_mib: int


@dataclass(frozen=True, kw_only=True)
class Pool:
    template: str
    shape: Shape
    warm: int
    target: int


@dataclass(frozen=True, kw_only=True)
class Worker:
    id: str
    driver: str
    driver_reason: str
    emulated: bool
    online: bool
    capacity: Capacity
    used_memory_mib: int
    """The sum of its sandboxes' sizes, which may reach `memory_overcommit` times its capacity."""
    resident_memory_mib: int
    """What its VMs really use."""
    memory_overcommit: float
    sandboxes: int
    pools: list[Pool]
    heartbeat_time: datetime
    draining: bool
    lost: bool
    """It was silent for too long, and its sandboxes are lost."""
    used_cpus: int
    platform: str
    """Running sandboxes move only to the same VMM and CPU, and to no older version or kernel."""
    problem: str
    """Why it cannot start VMs. Empty if it can."""


@dataclass(frozen=True, kw_only=True)
class JoinToken:
    token: str = field(repr=False)
    uses: int
    expire_time: datetime


@dataclass(frozen=True, kw_only=True)
class Exit:
    code: int
    """The exit status, or 128 plus the signal."""
    signal: int
    """The signal that ended the process, or zero."""
    timed_out: bool
    out_of_memory: bool
    """It was killed, and the sandbox ran out of memory while it ran."""


@dataclass(frozen=True, kw_only=True)
class ProcessInfo:
    pid: int
    argv: list[str]
    cwd: str
    user: str
    terminal: bool
    exit: Exit | None
    """None while it runs."""
    output_bytes: int | None
    """How much it has written. None in a sandbox from before logs."""


@dataclass(frozen=True)
class Output:
    stream: Literal["stdout", "stderr"]
    data: bytes


@dataclass(frozen=True, kw_only=True, repr=False)
class Result:
    """How a command ended, and what it wrote."""

    exit_code: int
    """The exit status, or 128 plus the signal."""
    signal: int
    timed_out: bool
    out_of_memory: bool
    stdout_bytes: bytes
    stderr_bytes: bytes
    truncated: bool
    """Some output is missing, because it passed `max_output` or the log's bound, or came late."""

    @cached_property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @cached_property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")

    @property
    def ok(self) -> bool:
        return self.exit_code == 0 and not self.timed_out

    def __repr__(self) -> str:
        stdout, stderr = (
            repr(text if len(text) <= 400 else f"{text[:200]}...{text[-200:]}")
            for text in (self.stdout, self.stderr)
        )
        names = ("timed_out", "out_of_memory", "truncated")
        flags = "".join(f", {name}=True" for name in names if getattr(self, name))
        return f"Result(exit_code={self.exit_code}, stdout={stdout}, stderr={stderr}{flags})"


@dataclass(frozen=True, kw_only=True)
class FileInfo:
    path: str
    type: FileType
    size: int
    mode: int
    owner: str
    group: str
    modify_time: datetime
    symlink_target: str

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


@dataclass(frozen=True, kw_only=True)
class FileEvent:
    path: str
    """Relative to the watched folder."""
    change: Change


@dataclass(frozen=True, kw_only=True)
class Download:
    size: int
    """Bytes of file content."""
    skipped: dict[str, str]
    """Why each entry was left out, by its name. Empty unless `check=False`."""
