"""One command, from its start until it is forgotten."""

import asyncio
import os
import signal
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress

from caisson_guest import errors
from caisson_guest.errors import AgentError
from caisson_guest.processes import output, spawn
from caisson_guest.processes.cgroups import Cgroup
from caisson_guest.processes.pipes import Input, Outputs
from caisson_guest.timeouts import Timer
from caisson_proto.api.v1 import process_pb2

_EVENT_BYTES = 128 * 1024
_MAX_LISTED_BYTES = 16 * 1024


class Process:
    def __init__(
        self,
        command: process_pb2.Command,
        user: str,
        child: spawn.Child,
        cgroup: Cgroup,
        budget: output.OutputBudget,
        thawed: Callable[[], bool],
    ) -> None:
        self.pid = child.pid
        self.idempotency_key = ""
        self.exit: process_pb2.Exit | None = None
        # Held for as long as anything of its tree lives.
        self.cgroup: Cgroup | None = cgroup
        self._argv = shorten(list(command.argv), _MAX_LISTED_BYTES)
        self._env = command.env if command.ByteSize() <= _MAX_LISTED_BYTES else None
        self._tag = command.tag
        self._cwd = child.cwd
        self._user = user
        self._terminal = child.terminal
        self._timed_out = False
        self._forgotten = False
        self._readers = 0
        self._changed = asyncio.Event()
        self._log = output.OutputLog(
            budget, command.drop_unread_output, command.drop_unattended_output
        )
        kinds = {child.stdout: output.STDOUT}
        if child.stderr is not None:
            kinds[child.stderr] = output.STDERR
        self._outputs = Outputs(kinds, self._log, self._changed.set)
        self._input = None if child.stdin is None else Input(child.stdin, self._has_terminal)
        self._timer = Timer(command.timeout_ms / 1000 or None, self._time_out, thawed)

    @property
    def _has_terminal(self) -> bool:
        return self._terminal is not None

    @property
    def has_unread_output(self) -> bool:
        return self._log.has_unread

    def describe(self, max_bytes: int) -> process_pb2.Process:
        listed = process_pb2.Process(
            pid=self.pid,
            argv=shorten(self._argv, max_bytes * 3 // 4),
            cwd=shorten([self._cwd], max_bytes // 4)[0],
            user=self._user[:32],
            terminal=self._has_terminal,
            exit=self.exit,
            tag=self._tag,
            env=self._env,
        )
        if listed.ByteSize() > max_bytes:
            listed.ClearField("env")
        return listed

    async def events(self, offset: int | None) -> AsyncGenerator[process_pb2.ProcessEvent, None]:
        """From an offset in the output, or from its present end."""
        if offset is None:
            offset = self._log.end
        if offset > self._log.end:
            raise AgentError(
                errors.INVALID_ARGUMENT,
                f"Process {self.pid} has written {self._log.end} bytes, so offset {offset} is "
                "past the end. Attach at the offset of an event that it sent.",
            )
        self._readers += 1
        self._log.count_reader(1)
        try:
            self._log.mark_read(offset)
            yield process_pb2.ProcessEvent(started=self.pid, offset=offset)
            while True:
                if piece := self._log.read(offset, _EVENT_BYTES):
                    yield _event(piece, offset)
                    offset = piece.end
                elif self.exit is not None:
                    yield process_pb2.ProcessEvent(exited=self.exit, offset=offset)
                    return
                else:
                    self._changed.clear()
                    await self._changed.wait()
        finally:
            self._readers -= 1
            self._log.count_reader(-1)
            self._discard_if_unwanted()

    async def send_input(self, data: bytes, offset: int | None, close: bool, writer: str) -> int:
        if self._input is not None:
            return await self._input.write(data, offset, close, writer)
        if data:
            raise AgentError(
                errors.WRONG_STATE,
                f"Process {self.pid} takes no input. Start it with its stdin kept open.",
            )
        return 0

    def signal(self, number: int) -> None:
        """A process that has just ended is no error: no caller could avoid that race."""
        if number == signal.SIGKILL and self.cgroup:
            self.cgroup.kill()
        # Its group's id cannot be given out again while a member lives.
        if self.exit is None or self.cgroup:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, number)

    def resize(self, size: process_pb2.TerminalSize) -> None:
        if self._terminal is None:
            raise AgentError(
                errors.WRONG_STATE, f"Process {self.pid} has no terminal. Start it with one."
            )
        if self.exit is None:
            spawn.resize(self._terminal, size)

    def finish(self, wait_status: int, memory_ran_out: bool) -> None:
        code = os.waitstatus_to_exitcode(wait_status)
        timed_out = self._timed_out and code == -signal.SIGKILL
        # A shell passes on its child's death as a status.
        killed = code in (-signal.SIGKILL, 128 + signal.SIGKILL)
        self.exit = process_pb2.Exit(
            code=code if code >= 0 else 128 - code,
            signal=max(-code, 0),
            timed_out=timed_out,
            out_of_memory=memory_ran_out and killed and not timed_out,
        )
        self._env = None
        self._changed.set()
        self._timer.cancel()
        self._outputs.finish(self._has_terminal)
        self._log.finish()
        if self._input:
            self._input.close()
        if self._terminal is not None:
            os.close(self._terminal)

    def forget(self) -> None:
        self._forgotten = True
        self._discard_if_unwanted()

    def _discard_if_unwanted(self) -> None:
        if self._forgotten and not self._readers:
            self._log.discard()

    def _time_out(self) -> None:
        self._timed_out = True
        self.signal(signal.SIGKILL)


def shorten(words: list[str], max_bytes: int) -> list[str]:
    """Cuts a list of words to about this size when encoded, marking the cut with an ellipsis."""
    kept: list[str] = []
    for word in words:
        encoded = word.encode()
        max_bytes -= len(encoded) + 16
        if max_bytes < 0:
            return [*kept, encoded[:max_bytes].decode(errors="ignore") + "..."]
        kept.append(word)
    return kept


def _event(piece: output.Piece, offset: int) -> process_pb2.ProcessEvent:
    if piece.kind == output.STDOUT:
        return process_pb2.ProcessEvent(stdout=piece.data, offset=piece.end)
    if piece.kind == output.STDERR:
        return process_pb2.ProcessEvent(stderr=piece.data, offset=piece.end)
    return process_pb2.ProcessEvent(skipped=piece.end - offset, offset=piece.end)
