"""One command, from its start until it is forgotten."""

import asyncio
import math
import os
import signal
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress

from caisson_guest.model import errors, output_blocks
from caisson_guest.model.errors import AgentError
from caisson_guest.services.processes import spawn, trailing_output
from caisson_guest.services.processes.cgroups import Cgroup
from caisson_guest.services.processes.logs import Cursor, Log, LogPool
from caisson_guest.services.processes.pipes import Input, Outputs
from caisson_guest.system.timeouts import Timer
from caisson_proto.api.v1 import process_pb2

# How long the log is held for a reader that may be on its way: after a detached start, and after
# a stream has broken.
_FIRST_READER_SECONDS = 2
_RETURNING_READER_SECONDS = 10
_MAX_LISTED_BYTES = 16 * 1024


class Process:
    def __init__(
        self,
        command: process_pb2.Command,
        user: str,
        child: spawn.Child,
        cgroup: Cgroup,
        logs: LogPool,
        thawed: Callable[[], bool],
    ) -> None:
        self.pid = child.pid
        # The second exists once it has made a group or a session of its own.
        self._groups = {child.group, child.pid}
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
        self._thawed = thawed
        self._loop = asyncio.get_running_loop()
        self._finishing: asyncio.Task[None] | None = None
        self._log = Log(logs)
        # The rest of the log is for what was on its way to a reader when its stream broke.
        self._detached_lead = logs.bounds.each // 4
        # Offsets in the log: how far attached readers have got, and where the command ended.
        self._read_to = self._exit_offset = 0
        self._stdin_name = "" if child.stdin is None else f"pipe:[{os.fstat(child.stdin).st_ino}]"
        kinds = {child.stdout: output_blocks.STDOUT}
        if child.stderr is not None:
            kinds[child.stderr] = output_blocks.STDERR
        self._outputs = Outputs(kinds, self._log, self._changed.set)
        self._input = None if child.stdin is None else Input(child.stdin, self.has_terminal)
        self._timer = Timer(command.timeout_ms / 1000 or None, self._time_out, thawed)

    @property
    def has_terminal(self) -> bool:
        return self._terminal is not None

    @property
    def output_bytes(self) -> int:
        return self._log.end

    @property
    def retention_rank(self) -> tuple[bool, bool]:
        """Orders ended commands by how much they would be missed."""
        return self._outputs.is_open, not self._log.delivered

    @property
    def is_reaped(self) -> bool:
        return self.exit is not None or self._finishing is not None

    def describe(self, max_bytes: int) -> process_pb2.Process:
        listed = process_pb2.Process(
            pid=self.pid,
            argv=shorten(self._argv, max_bytes * 3 // 4),
            cwd=shorten([self._cwd], max_bytes // 4)[0],
            user=self._user[:32],
            terminal=self.has_terminal,
            exit=self.exit,
            tag=self._tag,
            env=self._env,
            output_bytes=self.output_bytes,
        )
        if listed.ByteSize() > max_bytes:
            listed.ClearField("env")
        return listed

    def expect_reader(self) -> None:
        if not self._log.end and not self._log.cursors:
            expires = self._loop.time() + _FIRST_READER_SECONDS
            self._log.add_cursor(Cursor(0, self._detached_lead, expires, detached=True))

    def offset_for(self, request: process_pb2.AttachProcessRequest) -> int:
        if request.from_unread:
            return self._read_to
        return self._log.end if request.from_now else request.offset

    async def events(
        self, offset: int, stall_seconds: float = 0
    ) -> AsyncGenerator[process_pb2.ProcessEvent, None]:
        """Every byte from an offset up to the command's end. The process waits for this reader."""
        self._check_offset(offset)
        self._log.add_cursor(cursor := Cursor(offset))
        try:
            yield process_pb2.ProcessEvent(started=self.pid, offset=offset)
            async with aclosing(self._output(offset, self._command_end)) as events:
                async for event in events:
                    cursor.offset = offset = event.offset
                    cursor.expires = self._loop.time() + (stall_seconds or math.inf)
                    self._read_to = max(self._read_to, offset)
                    self._log.cursors_changed()
                    yield event
                    cursor.expires = math.inf
        except BaseException:
            cursor.detached, cursor.lead = True, self._detached_lead
            cursor.expires = min(cursor.expires, self._loop.time() + _RETURNING_READER_SECONDS)
            self._log.cursors_changed()
            raise
        self._log.remove_cursor(cursor)
        self._log.delivered = True
        yield process_pb2.ProcessEvent(exited=self.exit, offset=offset)

    def read_log(self, offset: int, follow: bool) -> AsyncGenerator[process_pb2.ProcessEvent, None]:
        """With what was written after the command's end. The process never waits for this."""
        self._check_offset(offset)
        end = self._log.end
        return self._output(offset, self._log_end if follow else lambda: end)

    def _command_end(self) -> int | None:
        return None if self.exit is None else self._exit_offset

    def _log_end(self) -> int | None:
        return None if self._outputs.is_open else self._log.end

    def _check_offset(self, offset: int) -> None:
        if offset > self._log.end:
            raise AgentError(
                errors.INVALID_ARGUMENT,
                f"Process {self.pid} has written {self._log.end} bytes, so offset {offset} is "
                "past the end. Use the offset of an event that it sent.",
            )

    async def _output(
        self, offset: int, find_end: Callable[[], int | None]
    ) -> AsyncGenerator[process_pb2.ProcessEvent, None]:
        self._readers += 1
        try:
            while (end := find_end()) is None or offset < end:
                if offset < self._log.end:
                    for piece in await self._log.read(offset, end or self._log.end):
                        yield _event(piece, offset)
                        offset = piece.end
                else:
                    self._changed.clear()
                    await self._changed.wait()
        finally:
            self._readers -= 1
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
            for group in self._groups:
                with suppress(ProcessLookupError):
                    os.killpg(group, number)

    def resize(self, size: process_pb2.TerminalSize) -> None:
        if self._terminal is None:
            raise AgentError(
                errors.WRONG_STATE, f"Process {self.pid} has no terminal. Start it with one."
            )
        if self.exit is None:
            spawn.resize(self._terminal, size)

    def finish(self, wait_status: int, on_end: Callable[[], None]) -> None:
        """Its first process has gone. It ends now, or once the rest of its output has come."""
        code = os.waitstatus_to_exitcode(wait_status)
        timed_out = self._timed_out and code == -signal.SIGKILL
        outcome = process_pb2.Exit(
            code=code if code >= 0 else 128 - code,
            signal=max(-code, 0),
            timed_out=timed_out,
        )
        self._timer.cancel()
        if self._input:
            self._input.close()
        self._outputs.drain(self.has_terminal)
        if self._outputs.is_open:
            self._finishing = asyncio.create_task(self._end_later(outcome, on_end))
        else:
            self._end(outcome, on_end)

    async def _end_later(self, outcome: process_pb2.Exit, on_end: Callable[[], None]) -> None:
        assert self.cgroup
        try:
            outcome.output_unfinished = await trailing_output.wait_for_output(
                self.cgroup.path,
                self._outputs,
                self._stdin_name,
                self._timer.remaining,
                self._thawed,
            )
            self._outputs.drain(self.has_terminal)
        finally:
            self._end(outcome, on_end)

    def _end(self, outcome: process_pb2.Exit, on_end: Callable[[], None]) -> None:
        outcome.out_of_memory = bool(self.cgroup and self.cgroup.memory_kills())
        self.exit, self._exit_offset = outcome, self._log.end
        self._env = None
        self._outputs.in_background = True
        self._changed.set()
        if self._terminal is not None:
            os.close(self._terminal)
        on_end()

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


def _event(piece: output_blocks.Piece, offset: int) -> process_pb2.ProcessEvent:
    if piece.kind == output_blocks.STDOUT:
        return process_pb2.ProcessEvent(stdout=piece.data, offset=piece.end)
    if piece.kind == output_blocks.STDERR:
        return process_pb2.ProcessEvent(stderr=piece.data, offset=piece.end)
    return process_pb2.ProcessEvent(skipped=piece.end - offset, offset=piece.end)
