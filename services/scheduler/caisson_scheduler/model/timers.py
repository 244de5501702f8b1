"""When a sandbox is paused, suspended or deleted by itself. Zero turns a timer off."""

from datetime import datetime, timedelta
from typing import NamedTuple, Self

from caisson_proto.api.v1 import sandbox_pb2
from caisson_scheduler.model.states import RESIDENT, State, Verb

# A call that wakes a sandbox needs time to finish, however short the last timeout was.
LEAST_TIMEOUT_ON_WAKE = 300


class Timers(NamedTuple):
    idle_pause_seconds: int = 0
    idle_suspend_seconds: int = 0
    lifetime_seconds: int = 0
    timeout_seconds: int = 0
    on_timeout: int = sandbox_pb2.TIMEOUT_ACTION_UNSPECIFIED
    retention_seconds: int = 0
    manual_wake: bool = False

    def changed_by(self, asked: sandbox_pb2.Timers) -> Self:
        given = {field.name: value for field, value in asked.ListFields()}
        return self._replace(**{name: given[name] for name in self._fields if name in given})

    def to_proto(self, checkpoint_seconds: int) -> sandbox_pb2.Timers:
        return sandbox_pb2.Timers(**self._asdict(), checkpoint_seconds=checkpoint_seconds)

    def deadline(self, state: State, now: datetime, least: int = 0) -> datetime | None:
        """For a sandbox that has just entered the state."""
        seconds = self.retention_seconds if state is State.SUSPENDED else self.timeout_seconds
        return _after(now, seconds and max(seconds, least))

    def end(self, start: datetime) -> datetime | None:
        return _after(start, self.lifetime_seconds)

    def expiry(
        self, state: State, start: datetime, deadline: datetime | None, preempted: bool = False
    ) -> datetime | None:
        """When the next timer expires that does not depend on use. `start` is the lifetime's."""
        if state is State.DELETED:
            return None
        # It cannot be suspended, and its owner wanted its files kept.
        kept = (state is State.LOST or preempted) and self.on_timeout
        times = (self.end(start), None if kept else deadline)
        return min(filter(None, times), default=None)


def _after(start: datetime, seconds: int) -> datetime | None:
    return start + timedelta(seconds=seconds) if seconds else None


def restarts_deadline(before: State, after: State) -> bool:
    """A pause does not stop the timeout."""
    started = after is State.RUNNING and before not in (State.RUNNING, State.PAUSED)
    return started or (after is State.SUSPENDED and before is not State.SUSPENDED)


def retimed(
    timers: Timers,
    deadline: datetime | None,
    state: State,
    asked: sandbox_pb2.UpdateSandboxRequest,
    now: datetime,
) -> tuple[Timers, datetime | None]:
    """The timers and the deadline after an update."""
    changed = timers.changed_by(asked.timers)
    suspended = state is State.SUSPENDED
    afresh = changed.deadline(state, now)
    shortens = not suspended and deadline and afresh and afresh <= deadline
    if asked.extend_only and (shortens or not timers.timeout_seconds):
        changed = changed._replace(timeout_seconds=timers.timeout_seconds)
        if not suspended:
            return changed, deadline
    restarts = asked.timers.HasField("retention_seconds" if suspended else "timeout_seconds")
    # A lost sandbox is kept beyond a timeout that would have suspended it.
    if state is State.LOST and changed.on_timeout != timers.on_timeout:
        restarts = True
    return changed, afresh if restarts else deadline


class Due(NamedTuple):
    verb: Verb
    reason: str
    disks_only: bool = False
    min_idle_seconds: int = 0


def expiry_action(state: State, timers: Timers, at_deadline: bool) -> Due:
    if not at_deadline:
        return Due(Verb.DELETE, "its lifetime was over")
    if state is State.SUSPENDED:
        return Due(Verb.DELETE, "it was suspended for longer than its retention")
    verb = Verb.SUSPEND if timers.on_timeout and state in RESIDENT else Verb.DELETE
    disks_only = timers.on_timeout == sandbox_pb2.TIMEOUT_ACTION_SUSPEND_DISKS
    return Due(verb, "its timeout was reached", disks_only)


def idle_action(state: State, timers: Timers, idle_seconds: float) -> Due | None:
    if state in (State.RUNNING, State.PAUSED) and 0 < timers.idle_suspend_seconds <= idle_seconds:
        verb, seconds = Verb.SUSPEND, timers.idle_suspend_seconds
    elif state is State.RUNNING and 0 < timers.idle_pause_seconds <= idle_seconds:
        verb, seconds = Verb.PAUSE, timers.idle_pause_seconds
    else:
        return None
    return Due(verb, f"it was idle for {seconds} s", min_idle_seconds=seconds)
