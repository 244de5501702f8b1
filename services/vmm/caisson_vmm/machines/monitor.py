"""Pings a machine's guest: for its use of CPU, memory and disk, and to see that it lives."""

import logging
import time
from collections import deque
from contextlib import suppress

from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1.sandbox_pb2 import Usage
from caisson_proto.guest.v1.agent_pb2 import PingRequest, PingResponse, ReadCpuTimeRequest
from caisson_vmm.machines.control import RUNNING, RunControl
from caisson_vmm.machines.oom_kills import OomKills
from caisson_vmm.model import exit_reason
from caisson_vmm.model.idle import is_working

log = logging.getLogger(__name__)

_SILENT_SECONDS = 2
_SAMPLE_SECONDS = 5
_MAX_SAMPLES = 720
# In place of the CPU time of a paused guest, which cannot be asked.
_WHILE_PAUSED = -1


class UsageHistory:
    def __init__(self) -> None:
        # Serialised, which takes a tenth of the memory.
        self._samples: deque[bytes] = deque(maxlen=_MAX_SAMPLES)
        self._last = float("-inf")

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._last >= _SAMPLE_SECONDS

    def note(self, answer: PingResponse) -> None:
        if self.is_due:
            self._last = time.monotonic()
            sample = Usage(
                cpu_permille=min(answer.cpu_permille, 1000),
                memory_used_bytes=answer.memory_used_bytes,
                memory_cached_bytes=answer.memory_cached_bytes,
                memory_total_bytes=answer.memory_total_bytes,
                disk_used_bytes=answer.disk_used_bytes,
                disk_total_bytes=answer.disk_total_bytes,
            )
            sample.time.GetCurrentTime()
            self._samples.append(sample.SerializeToString())

    def samples(self) -> list[Usage]:
        return [Usage.FromString(sample) for sample in self._samples]


class GuestMonitor:
    def __init__(self, control: RunControl) -> None:
        self.usage = UsageHistory()
        self.oom_kills = OomKills(control.process.id)
        self._control = control
        self._pinged_at = time.monotonic()
        self._pinging = False
        self._console = ""
        self._cpu_time: int | None = None

    @property
    def is_silent(self) -> bool:
        asked = self._control.cpus_run and (self._pinging or self._control.stopping)
        return asked and time.monotonic() - self._pinged_at > _SILENT_SECONDS

    def ping_is_due(self, at_once: bool = False) -> bool:
        control, period = self._control, self._control.activity.ping_seconds
        due = at_once or control.needs_refresh or time.monotonic() - self._pinged_at >= period
        stopped = control.stopping or control.held_since is not None
        return due and control.state == RUNNING and not self._pinging and not stopped

    async def ping(self) -> None:
        """Keeps the clock right, learns of activity, and fails the calls of a silent guest."""
        control, process = self._control, self._control.process
        self._pinging, self._pinged_at, stops = True, time.monotonic(), control.stops
        try:
            if control.needs_refresh and not control.stopping:
                await control.agent.refresh(process.id)
                control.needs_refresh = False
            answer = await control.agent.ping()
            control.activity.measure(is_working(answer, process.record.spec.shape.cpus))
            self.oom_kills.note(answer.memory_kills)
            self.usage.note(answer)
        except CaissonError as error:
            stopped = stops != control.stops or control.stopping or process.removed
            if control.state == RUNNING and not stopped and not process.store_wait():
                log.warning("guest fault", extra={"sandbox": process.id, "error": error.message})
                control.activity.measure(working=False)
                control.agent.disconnect(error)
        finally:
            self._pinging = False

    async def check_for_work(self) -> None:
        """Notes a change unless it is known that no command has run since the last check."""
        control, cpu_time = self._control, None
        if control.paused:
            cpu_time = _WHILE_PAUSED
        elif control.cpus_run:
            # An older agent lacks the method.
            with suppress(CaissonError):
                answer = await control.agent.call(ReadCpuTimeRequest(), control.brief_seconds)
                cpu_time = answer.commands_microseconds
        if cpu_time is None or cpu_time != self._cpu_time:
            control.activity.may_have_changed = True
        self._cpu_time = cpu_time

    def may_have_shut_down(self) -> bool:
        """Reads the console, and says so once for each time that it ends like a shutdown."""
        console = self._control.process.jail.read_log()
        if console == self._console or self._control.state != RUNNING or self._control.held_seconds:
            return False
        self._console = console
        return exit_reason.has_shut_down(console)

    async def end_if_silent(self) -> None:
        """Firecracker runs on after a guest powers off. A program may only have printed that."""
        stops = self._control.stops
        try:
            await self._control.agent.call(PingRequest(), self._control.brief_seconds)
        except CaissonError as error:
            stopped = stops != self._control.stops or self._control.stopping
            waits = self._control.process.store_wait()
            if error.reason == Reason.GUEST_FAULT and not stopped and not waits:
                self._control.process.jail.kill()
            else:
                self._console = ""  # Something else explains the silence, so ask again later.
