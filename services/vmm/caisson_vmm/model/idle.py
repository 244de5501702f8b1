"""How long a machine has been idle, by its calls and its CPU. netgw adds outbound traffic."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from caisson_proto.guest.v1.agent_pb2 import PingResponse
from caisson_vmm.machines.activity import Call, Calls

# Of one CPU. A server that polls stays well below it, also under emulation.
BUSY_PERMILLE = 50
# For the whole guest, whose figure is coarser and has the agent's and the kernel's work in it.
_GUEST_BUSY_PERMILLE = 500
_PING_SECONDS = 2
_SLOW_PING_SECONDS = 10
_SLOW_AFTER_SECONDS = 20


def is_working(answer: PingResponse, cpus: int) -> bool:
    """An older agent knows only the whole guest's share, of all its CPUs."""
    whole = answer.cpu_permille * cpus
    if not answer.HasField("commands_cpu_permille"):
        return whole >= BUSY_PERMILLE
    return answer.commands_cpu_permille >= BUSY_PERMILLE or whole >= _GUEST_BUSY_PERMILLE


def idle_seconds(
    now: float, used_at: float, measured_at: float, *, running: bool, in_use: bool
) -> float:
    """A running guest may have begun to work since its CPU was last measured."""
    if not running:
        return now - used_at
    return 0 if in_use else max(measured_at - used_at, 0)


class Activity:
    def __init__(self) -> None:
        self.calls = Calls()
        self._used_at = self._measured_at = time.monotonic()

    @property
    def ping_seconds(self) -> float:
        quiet = time.monotonic() - self._used_at > _SLOW_AFTER_SECONDS
        return _SLOW_PING_SECONDS if quiet and not self.calls.in_use else _PING_SECONDS

    @contextmanager
    def during(self, call: Call) -> Iterator[None]:
        self.touch()
        try:
            with self.calls.holding(call):
                yield
        finally:
            if call.is_use:
                self.touch()

    def touch(self) -> None:
        self._used_at = time.monotonic()

    def measure(self, working: bool) -> None:
        """Takes what the guest did since the last measure."""
        self._measured_at = time.monotonic()
        if working:
            self._used_at = self._measured_at

    def idle_seconds(self, running: bool) -> float:
        times = time.monotonic(), self._used_at, self._measured_at
        return idle_seconds(*times, running=running, in_use=self.calls.in_use)
