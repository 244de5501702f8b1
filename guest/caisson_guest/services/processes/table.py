"""The commands that are running or lately ended. As init, it also reaps every orphan."""

import asyncio
import os
import signal
from contextlib import suppress
from functools import partial
from operator import attrgetter

from caisson_guest.model import errors
from caisson_guest.model.errors import AgentError
from caisson_guest.services.processes.cgroups import Cgroups
from caisson_guest.services.processes.logs import LogPool
from caisson_guest.services.processes.process import Process
from caisson_guest.services.processes.spawn import spawn
from caisson_guest.system import accounts, linux
from caisson_proto.api.v1 import process_pb2

MAX_RUNNING = 256
MAX_ENDED = 256
# A start that finds no room waits until no command has ended for this long.
MAX_WAIT_SECONDS = 60
_REAPS_PER_TURN = 64
_SWEEP_SECONDS = 1


class ProcessTable:
    """Must be made before any thread is, so that they all block SIGCHLD."""

    def __init__(self, cgroups: Cgroups, logs: LogPool) -> None:
        self._cgroups = cgroups
        self._logs = logs
        self._lock = asyncio.Lock()
        self._one_ended = asyncio.Event()
        self._last_end = 0.0
        self._running: dict[int, Process] = {}
        self._ended: dict[int, Process] = {}
        self._by_key: dict[str, Process] = {}
        # Ended, but with children that live on in their cgroups.
        self._lingering: list[Process] = []
        self._sweep_due = False
        self._loop = asyncio.get_running_loop()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        self._child_signals = linux.signalfd(signal.SIGCHLD)
        self._loop.add_reader(self._child_signals, self._reap)

    async def start(self, command: process_pb2.Command, idempotency_key: str = "") -> Process:
        """One start in each turn of the loop, or a burst would keep the host from any answer."""
        if earlier := self._by_key.get(idempotency_key):
            return earlier
        asked_at = self._loop.time()
        await self._lock.acquire()
        try:
            if len(self._running) >= MAX_RUNNING:
                self._one_ended.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(max(asked_at, self._last_end) + MAX_WAIT_SECONDS):
                        await self._one_ended.wait()
            # Joining a frozen cgroup would freeze the agent.
            while not self._cgroups.thawed.is_set():
                await self._cgroups.thawed.wait()
            return self._start(command, idempotency_key)
        finally:
            self._loop.call_soon(self._lock.release)

    def _start(self, command: process_pb2.Command, idempotency_key: str) -> Process:
        if earlier := self._by_key.get(idempotency_key):
            return earlier
        if len(self._running) >= MAX_RUNNING:
            raise AgentError(
                errors.LIMIT_EXCEEDED,
                f"The sandbox is running {MAX_RUNNING} commands already, so this one was not "
                "started. End some of them.",
            )
        account = accounts.current().find(command.user)
        cgroup = self._cgroups.acquire()
        try:
            with self._cgroups.joined(cgroup):
                child = spawn(command, account)
        except BaseException:
            self._cgroups.release(cgroup)
            raise
        if same_pid := self._ended.get(child.pid):
            self.forget(same_pid)
        thawed = self._cgroups.thawed.is_set
        process = Process(command, account.name, child, cgroup, self._logs, thawed)
        self._running[child.pid] = process
        if idempotency_key:
            process.idempotency_key = idempotency_key
            self._by_key[idempotency_key] = process
        return process

    def find(self, pid: int) -> Process:
        process = self._running.get(pid) or self._ended.get(pid)
        if process is None:
            raise AgentError(
                errors.PROCESS_NOT_FOUND,
                f"No command with pid {pid} is running or lately ended. List the processes.",
            )
        return process

    def all(self) -> list[Process]:
        return sorted([*self._running.values(), *self._ended.values()], key=lambda each: each.pid)

    def forget(self, ended: Process) -> None:
        del self._ended[ended.pid]
        self._by_key.pop(ended.idempotency_key, None)
        ended.forget()

    def _reap(self) -> None:
        with suppress(BlockingIOError):
            os.read(self._child_signals, 1024)
        if self._lingering and not self._sweep_due:
            self._sweep_due = True
            self._loop.call_later(_SWEEP_SECONDS, self._sweep)
        for _ in range(_REAPS_PER_TURN):
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            if (process := self._running.get(pid)) and not process.is_reaped:
                process.finish(status, partial(self._retire, process))
        # More may be waiting, but so may the host. The signal brings this back on the next turn.
        os.kill(os.getpid(), signal.SIGCHLD)

    def _retire(self, process: Process) -> None:
        self._ended[process.pid] = self._running.pop(process.pid)
        self._last_end = self._loop.time()
        self._one_ended.set()
        if len(self._ended) > MAX_ENDED:
            older = list(self._ended.values())[: MAX_ENDED // 2]
            # A background job's log should outlast a run of short commands.
            self.forget(min(older, key=attrgetter("retention_rank")))
        if not self._release_cgroup(process):
            self._lingering.append(process)

    def _sweep(self) -> None:
        self._sweep_due = False
        self._lingering = [each for each in self._lingering if not self._release_cgroup(each)]

    def _release_cgroup(self, process: Process) -> bool:
        if process.cgroup and process.cgroup.is_empty():
            self._cgroups.release(process.cgroup)
            process.cgroup = None
        return process.cgroup is None
