"""When a sandbox sleeps and ends by itself. Zero turns a timer off."""

from datetime import datetime, timedelta
from typing import NamedTuple, Self

from caisson_proto.api.v1 import sandbox_pb2
from caisson_scheduler.lifecycle import Action, State


class Timers(NamedTuple):
    idle_pause_seconds: int = 0
    idle_suspend_seconds: int = 0
    lifetime_seconds: int = 0

    def changed_by(self, asked: sandbox_pb2.Timers) -> Self:
        return self._replace(**{field.name: value for field, value in asked.ListFields()})

    def to_proto(self) -> sandbox_pb2.Timers:
        return sandbox_pb2.Timers(**self._asdict())

    def expiry(self, created: datetime) -> datetime | None:
        return created + timedelta(seconds=self.lifetime_seconds) if self.lifetime_seconds else None


class Due(NamedTuple):
    action: Action
    after_seconds: int


def idle_action(state: State, timers: Timers, idle_seconds: float) -> Due | None:
    if state in (State.RUNNING, State.PAUSED) and 0 < timers.idle_suspend_seconds <= idle_seconds:
        return Due(Action.SUSPEND, timers.idle_suspend_seconds)
    if state is State.RUNNING and 0 < timers.idle_pause_seconds <= idle_seconds:
        return Due(Action.PAUSE, timers.idle_pause_seconds)
    return None
