"""The calls under way in one machine, and what each means for a pause or a suspend."""

import asyncio
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import Enum, auto

from caisson_lib.base.errors import CaissonError
from caisson_proto.api.v1 import process_pb2
from caisson_vmm.agent.client import Agent

_LIST = process_pb2.DESCRIPTOR.services_by_name["ProcessService"].methods_by_name["ListProcesses"]
# What a stop allows a call that cannot be taken up again, and one that can or may never end.
FINISH_SECONDS = 10
BRIEF_SECONDS = 2
_POLL_SECONDS = 0.02
# How long a client's last data on a port may be waiting for an answer: see `after_client`.
FIRST_REQUEST_SECONDS, LATER_SECONDS, WAKING_SECONDS = 3600, 600, 30


class Kind(Enum):
    # A file call, a cell, or anything else with one answer.
    REQUEST = auto()
    # A caller waits for a command's end, or for a server's answer on a port.
    WAIT = auto()
    # Someone is at a terminal, or may wait on a port. What they send next wakes the sandbox.
    ATTENDED = auto()
    # A watch, a follower of a log, or a connection to a port that has had its answer.
    PASSIVE = auto()


def after_client(answered: bool, paused: bool) -> tuple[Kind, float]:
    """What a connection to a port is once its client has sent data, and for how long.

    After the first answer, data may be a request or only a reply, such as a WebSocket's pong.
    """
    if not answered:
        return Kind.WAIT, FIRST_REQUEST_SECONDS
    return (Kind.WAIT, WAKING_SECONDS) if paused else (Kind.ATTENDED, LATER_SECONDS)


@dataclass(eq=False)
class Call:
    kind: Kind
    # The process that it is attached to.
    pid: int = 0
    # A stream that has had a response, so that a command's can be taken up from there.
    begun: bool = False
    # When it began, or last carried data to or from a port.
    since: float = field(default_factory=time.monotonic)
    # After this long it is passive, whatever its kind.
    lapse_seconds: float = math.inf

    @property
    def is_use(self) -> bool:
        return self.kind is not Kind.PASSIVE and time.monotonic() - self.since < self.lapse_seconds

    @property
    def must_finish(self) -> bool:
        return self.is_use and self.kind is not Kind.ATTENDED

    def carry(self, kind: Kind, lapse_seconds: float = math.inf) -> None:
        self.kind, self.since, self.lapse_seconds = kind, time.monotonic(), lapse_seconds

    def holds_stop_until(self, asked_at: float) -> float:
        if self.kind is Kind.REQUEST:
            return asked_at + FINISH_SECONDS
        return min(self.since, asked_at) + BRIEF_SECONDS


class Calls:
    def __init__(self) -> None:
        self._calls: set[Call] = set()

    @property
    def in_use(self) -> bool:
        return any(call.is_use for call in self._calls)

    @property
    def awaited(self) -> bool:
        """Whether a caller would be left waiting by a sandbox that sleeps."""
        return any(call.must_finish for call in self._calls)

    @contextmanager
    def holding(self, call: Call) -> Iterator[None]:
        self._calls.add(call)
        try:
            yield
        finally:
            self._calls.remove(call)

    async def settle(self, agent: Agent) -> None:
        """Before a stop, once no new call is taken: gives those under way time to finish."""
        asked_at = time.monotonic()
        if any(call.pid for call in self._calls):
            await self._find_terminals(agent)
        while any(call.holds_stop_until(asked_at) > time.monotonic() for call in self._calls):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)

    async def _find_terminals(self, agent: Agent) -> None:
        """An attach does not say what it is to."""
        with suppress(CaissonError, TimeoutError):
            async with asyncio.timeout(FINISH_SECONDS):
                channel = await agent.channel()
                listed = await channel.call(_LIST, process_pb2.ListProcessesRequest())
            terminals = {process.pid for process in listed.processes if process.terminal}
            for call in self._calls:
                if call.pid and call.pid in terminals:
                    call.kind = Kind.ATTENDED
