"""A machine's calls under way, which delay a pause, and how long it has been idle."""

import asyncio
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from caisson_lib.base.errors import CaissonError
from caisson_proto.api.v1 import process_pb2
from caisson_vmm.agent.client import AgentClient
from caisson_vmm.model.idle import CallKind, idle_seconds

_LIST = process_pb2.DESCRIPTOR.services_by_name["ProcessService"].methods_by_name["ListProcesses"]
# What a stop allows a call that cannot be resumed, and one that can or may never end.
FINISH_SECONDS = 10
BRIEF_SECONDS = 2
_POLL_SECONDS = 0.02
_PING_SECONDS = 2
_SLOW_PING_SECONDS = 10
_SLOW_AFTER_SECONDS = 20


@dataclass(eq=False)
class GuestCall:
    kind: CallKind
    # The process that it is attached to.
    pid: int = 0
    # A stream that has had a response, so that a command's can be resumed from there.
    begun: bool = False
    # When it began, or last carried data to or from a port.
    since: float = field(default_factory=time.monotonic)
    # After this long it is passive, whatever its kind.
    expiry_seconds: float = math.inf

    @property
    def is_use(self) -> bool:
        return (
            self.kind is not CallKind.PASSIVE
            and time.monotonic() - self.since < self.expiry_seconds
        )

    @property
    def must_finish(self) -> bool:
        return self.is_use and self.kind is not CallKind.INTERACTIVE

    @property
    def unresumable(self) -> bool:
        return self.must_finish and not (self.kind is CallKind.WAIT and self.begun)

    def update(self, kind: CallKind, expiry_seconds: float = math.inf) -> None:
        self.kind, self.since, self.expiry_seconds = kind, time.monotonic(), expiry_seconds

    def delays_stop_until(self, asked_at: float, short_of_memory: bool = False) -> float:
        """Short of memory, a guest runs on only for a call that the stop would fail."""
        if short_of_memory:
            return asked_at + FINISH_SECONDS * self.unresumable
        if self.kind is CallKind.REQUEST:
            return asked_at + FINISH_SECONDS
        return min(self.since, asked_at) + BRIEF_SECONDS


class CallActivity:
    def __init__(self) -> None:
        # Since its last checkpoint.
        self.may_have_changed = True
        self._calls: set[GuestCall] = set()
        self._used_at = self._measured_at = time.monotonic()

    @property
    def in_use(self) -> bool:
        return any(call.is_use for call in self._calls)

    @property
    def awaited(self) -> bool:
        """Whether a caller would be left waiting by a sandbox that sleeps."""
        return any(call.must_finish for call in self._calls)

    @property
    def has_unresumable_call(self) -> bool:
        return any(call.unresumable for call in self._calls)

    @property
    def ping_seconds(self) -> float:
        quiet = time.monotonic() - self._used_at > _SLOW_AFTER_SECONDS
        return _SLOW_PING_SECONDS if quiet and not self.in_use else _PING_SECONDS

    @contextmanager
    def during(self, call: GuestCall) -> Iterator[None]:
        self.touch()
        self._calls.add(call)
        try:
            yield
        finally:
            self._calls.remove(call)
            if call.is_use:
                self.touch()

    def touch(self) -> None:
        self._used_at = time.monotonic()
        self.may_have_changed = True

    def measure(self, working: bool) -> None:
        """Takes what the guest did since the last measure."""
        self._measured_at = time.monotonic()
        if working:
            self._used_at = self._measured_at

    def idle_seconds(self, running: bool) -> float:
        times = time.monotonic(), self._used_at, self._measured_at
        return idle_seconds(*times, running=running, in_use=self.in_use)

    async def drain(self, agent: AgentClient, short_of_memory: bool = False) -> None:
        """Before a stop, once no new call is taken: gives those under way time to finish."""
        asked_at = time.monotonic()
        if not short_of_memory and any(call.pid for call in self._calls):
            await self._find_terminals(agent)
        while any(  # noqa: ASYNC110
            call.delays_stop_until(asked_at, short_of_memory) > time.monotonic()
            for call in self._calls
        ):
            await asyncio.sleep(_POLL_SECONDS)

    async def _find_terminals(self, agent: AgentClient) -> None:
        """An attach does not say what it is to."""
        with suppress(CaissonError, TimeoutError):
            async with asyncio.timeout(FINISH_SECONDS):
                channel = await agent.channel()
                listed = await channel.call(_LIST, process_pb2.ListProcessesRequest())
            terminals = {process.pid for process in listed.processes if process.terminal}
            for call in self._calls:
                if call.pid and call.pid in terminals:
                    call.kind = CallKind.INTERACTIVE
