"""Commands and terminals in a sandbox."""

import time
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import AsyncExitStack, aclosing, suppress
from typing import TypeAlias

from caisson import errors
from caisson._async import runtime
from caisson._async.sources import chunks_of
from caisson._async.transport import AsyncTransport
from caisson._inputs import arguments
from caisson._inputs.arguments import Command
from caisson._model.capture import DEFAULT_MAX_OUTPUT, Capture
from caisson._model.convert import to_record
from caisson._model.units import Duration, seconds
from caisson.records import Exit, Output, ProcessInfo, Result
from caisson.records.logs import Log, LogEntry
from caisson_proto.api.v1 import process_pb2 as pb

OnOutput: TypeAlias = Callable[[str], object]
_StartStream: TypeAlias = AsyncGenerator[pb.StartProcessResponse, None]

# Linux's numbers, whatever the client's system calls them.
_SIGKILL = 9
_SIGTERM = 15
_CLEAN_UP_SECONDS = 30
_MAX_FOLLOWED = 65536


def _entry(reply: pb.ReadLogResponse, seen: int) -> LogEntry | None:
    """What the reply has past an offset."""
    event = reply.event
    kind, new = event.WhichOneof("event"), event.offset - seen
    if new > 0 and (kind == "stdout" or kind == "stderr" or kind == "skipped"):
        return LogEntry(
            pid=reply.pid,
            title=reply.title,
            stream=kind,
            data=(event.stdout or event.stderr)[-new:],
            skipped=min(event.skipped, new),
            offset=event.offset,
        )
    return None


class AsyncProcess:
    """A process in a sandbox. It runs on whether or not anyone holds this handle."""

    def __init__(
        self, transport: AsyncTransport, sandbox_id: str, pid: int, offset: int = 0
    ) -> None:
        self._transport = transport
        self.sandbox_id = sandbox_id
        self.pid = pid
        self.offset = offset
        """Bytes of output read so far. Attach with it to go on from here."""
        self.skipped = 0
        """Bytes of output that had been cut from its log when they were asked for."""
        self.exit: Exit | None = None
        """How it ended, once its output has been read to the end."""
        self._start_stream: _StartStream | None = None
        self._captures = {"stdout": Capture(), "stderr": Capture()}
        self._taking_input = True
        self._output_unfinished = False

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.pid} in {self.sandbox_id}>"

    async def output(self, *, timeout: Duration | None = None) -> AsyncGenerator[Output, None]:
        """Yields output not yet read, until the process ends. A cut stream is picked up again.

        After `timeout`, raises `DeadlineExceededError` and leaves the process running.
        """
        if self.exit:
            return
        deadline = None if timeout is None else time.monotonic() + seconds(timeout)
        async with aclosing(self._events(deadline)) as events:
            async for event in events:
                kind = event.WhichOneof("event")
                if kind == "exited":
                    self.exit = to_record(Exit, event.exited)
                    self._output_unfinished = event.exited.output_unfinished
                elif kind == "skipped":
                    self.offset = event.offset
                    self.skipped += event.skipped
                elif kind == "stdout" or kind == "stderr":
                    self.offset = event.offset
                    yield Output(kind, getattr(event, kind))
        if not self.exit:
            raise errors.GuestFaultError("The process's output ended without an exit code.")

    async def _events(self, deadline: float | None) -> AsyncGenerator[pb.ProcessEvent, None]:
        if start_stream := self._start_stream:
            self._start_stream = None
            try:
                async for first in start_stream:
                    yield first.event
                return
            except (errors.UnavailableError, errors.DeadlineExceededError):
                if self.exit:
                    return
        request = pb.AttachProcessRequest(
            sandbox_id=self.sandbox_id, pid=self.pid, offset=self.offset
        )
        stream = self._transport.stream(
            request, pb.AttachProcessResponse, resumable=True, deadline=deadline
        )
        async with aclosing(stream) as replies:
            async for reply in replies:
                yield reply.event
                request.offset = self.offset

    async def wait(
        self,
        *,
        timeout: Duration | None = None,
        check: bool = False,
        on_stdout: OnOutput | None = None,
        on_stderr: OnOutput | None = None,
        max_output: int = DEFAULT_MAX_OUTPUT,
    ) -> Result:
        """Waits for the end, and returns the last `max_output` bytes of each stream.

        After `timeout`, raises `DeadlineExceededError`. The process runs on, and a later `wait`
        still returns what this one read.
        """
        callbacks = {"stdout": on_stdout, "stderr": on_stderr}

        async def report(stream: str, data: bytes) -> None:
            if callback := callbacks[stream]:
                text = self._captures[stream].decoder.decode(data, final=not data)
                if text:
                    await runtime.notify(callback, text)

        async with aclosing(self.output(timeout=timeout)) as chunks:
            async for chunk in chunks:
                self._captures[chunk.stream].add(chunk.data, max_output)
                await report(chunk.stream, chunk.data)
        for name in callbacks:
            await report(name, b"")
        assert self.exit
        stdout, stderr = self._captures.values()
        missing = self.skipped > 0 or self._output_unfinished
        result = Result(
            exit_code=self.exit.code,
            signal=self.exit.signal,
            timed_out=self.exit.timed_out,
            out_of_memory=self.exit.out_of_memory,
            stdout_bytes=bytes(stdout.data),
            stderr_bytes=bytes(stderr.data),
            truncated=stdout.truncated or stderr.truncated or missing,
        )
        if check and not result.ok:
            raise errors.CommandError(result)
        return result

    async def logs(self, *, offset: int = 0, max_output: int = DEFAULT_MAX_OUTPUT) -> Log:
        """The output so far, at once, with what its background jobs wrote after it ended."""
        text, streams = Capture(), {"stdout": Capture(), "stderr": Capture()}
        cut = False
        async with aclosing(self.stream_logs(offset=offset)) as entries:
            async for entry in entries:
                offset = entry.offset
                if entry.stream == "skipped":
                    cut = True
                    text.add(b"\n[%d bytes were cut from the log]\n" % entry.skipped, max_output)
                else:
                    text.add(entry.data, max_output)
                    streams[entry.stream].add(entry.data, max_output)
        return Log(
            text=text.data.decode(errors="replace"),
            stdout=streams["stdout"].data.decode(errors="replace"),
            stderr=streams["stderr"].data.decode(errors="replace"),
            truncated=cut or text.truncated,
            offset=offset,
        )

    async def stream_logs(
        self, *, offset: int = 0, follow: bool = False
    ) -> AsyncGenerator[LogEntry, None]:
        """Yields the output so far, or with `follow` until no process is left to write more.

        Unlike `output`, it never makes the process wait, and leaves this handle's `offset` alone.
        """
        offset = arguments.whole_number("offset", offset, 0, 2**64 - 1)
        request = pb.ReadLogRequest(
            sandbox_id=self.sandbox_id, pid=self.pid, offset=offset, follow=follow
        )
        stream = self._transport.stream(request, pb.ReadLogResponse, resumable=True)
        async with aclosing(stream) as replies:
            async for reply in replies:
                if entry := _entry(reply, request.offset):
                    request.offset = entry.offset
                    yield entry

    async def send(self, data: runtime.Source) -> None:
        """Writes to stdin or the terminal, and returns once the process has room for it."""
        async with aclosing(chunks_of(data)) as chunks:
            async for chunk in chunks:
                await self._input(chunk)

    async def close_stdin(self) -> None:
        await self._input(b"", close=True)

    async def feed(self, data: runtime.Source) -> None:
        """Sends `data` as the process's whole input, then closes it.

        Unlike `send`, it survives a restart of the server, and stops quietly if the process does.
        """
        offset = 0
        with suppress(errors.WrongStateError, errors.ProcessNotFoundError):
            async with aclosing(chunks_of(data)) as chunks:
                async for chunk in chunks:
                    if not self._taking_input:
                        return
                    await self._input(chunk, offset=offset)
                    offset += len(chunk)
            if self._taking_input:
                await self._input(b"", close=True)

    async def _input(self, data: bytes, *, offset: int | None = None, close: bool = False) -> None:
        request = pb.SendInputRequest(
            sandbox_id=self.sandbox_id, pid=self.pid, data=data, offset=offset, close=close
        )
        await self._transport.call(
            request, pb.SendInputResponse, repeatable=close or offset is not None, no_timeout=True
        )

    async def signal(self, number: int) -> None:
        """Sends a Linux signal to the process's group."""
        number = arguments.whole_number("signal", number, 1, 64)
        request = pb.SignalProcessRequest(sandbox_id=self.sandbox_id, pid=self.pid, signal=number)
        await self._transport.call(request, pb.SignalProcessResponse, repeatable=number == _SIGKILL)

    async def terminate(self) -> None:
        """Sends SIGTERM, unless the process has ended."""
        with suppress(errors.ProcessNotFoundError):
            await self.signal(_SIGTERM)

    async def kill(self) -> None:
        """Ends the process and all that it started, unless it has ended."""
        with suppress(errors.ProcessNotFoundError):
            await self.signal(_SIGKILL)

    async def resize(self, columns: int, rows: int) -> None:
        """Changes the size of the process's terminal."""
        request = pb.ResizeTerminalRequest(
            sandbox_id=self.sandbox_id, pid=self.pid, size=arguments.terminal_size(columns, rows)
        )
        await self._transport.call(request, pb.ResizeTerminalResponse, repeatable=True)

    async def _abandon(self) -> None:
        brief = self._transport.with_timeout(_CLEAN_UP_SECONDS)
        with suppress(errors.CaissonError):
            await AsyncProcess(brief, self.sandbox_id, self.pid).kill()


class AsyncProcesses:
    """`box.processes`: what runs in the background of one sandbox."""

    def __init__(self, transport: AsyncTransport, sandbox_id: str, detach: bool = True) -> None:
        self._transport = transport
        self._sandbox_id = sandbox_id
        self._detach = detach

    async def start(
        self,
        command: Command,
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        user: str | None = None,
        timeout: Duration | None = None,
        open_stdin: bool = False,
    ) -> AsyncProcess:
        """Starts a command and returns at once. Its output goes to its log, read or not."""
        message = arguments.command(command, env, cwd, user, timeout)
        message.open_stdin = open_stdin
        return await self._start(message)

    async def start_terminal(
        self,
        command: Command = ("/bin/bash", "-l"),
        *,
        columns: int = 80,
        rows: int = 24,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        user: str | None = None,
        timeout: Duration | None = None,
    ) -> AsyncProcess:
        """Starts a command, by default a shell, on a pseudo-terminal. All output is stdout."""
        env = {"TERM": "xterm-256color", **(env or {})}
        message = arguments.command(command, env, cwd, user, timeout)
        message.terminal.CopyFrom(arguments.terminal_size(columns, rows))
        message.open_stdin = True
        return await self._start(message)

    async def attach(self, pid: int, *, offset: int = 0) -> AsyncProcess:
        """A handle on a running or lately ended process, with its output from `offset`."""
        if not any(process.pid == pid for process in await self.list()):
            raise errors.ProcessNotFoundError(
                f"No running or lately ended process in {self._sandbox_id} has pid {pid!r}."
            )
        return AsyncProcess(self._transport, self._sandbox_id, pid, offset)

    async def list(self) -> list[ProcessInfo]:
        """The running and lately ended processes that were started through Caisson."""
        request = pb.ListProcessesRequest(sandbox_id=self._sandbox_id)
        reply = await self._transport.call(request, pb.ListProcessesResponse)
        return [to_record(ProcessInfo, process) for process in reply.processes]

    async def stream_logs(self, *, follow: bool = False) -> AsyncGenerator[LogEntry, None]:
        """Yields the logs of all listed processes but terminals, with `follow` as they grow."""
        request = pb.ReadLogRequest(sandbox_id=self._sandbox_id, pid=0, follow=follow)
        # A stream that was cut begins again, so what it repeats is left out.
        seen: dict[int, int] = {}
        stream = self._transport.stream(request, pb.ReadLogResponse, resumable=True)
        async with aclosing(stream) as replies:
            async for reply in replies:
                if entry := _entry(reply, seen.get(reply.pid, 0)):
                    seen.pop(entry.pid, None)
                    seen[entry.pid] = entry.offset
                    if len(seen) > _MAX_FOLLOWED:
                        del seen[next(iter(seen))]
                    yield entry

    def _attached(self) -> "AsyncProcesses":
        """For a caller that reads all the output at once: what it starts waits for that reader."""
        return AsyncProcesses(self._transport, self._sandbox_id, detach=False)

    def _handle(self, pid: int) -> AsyncProcess:
        return AsyncProcess(self._transport, self._sandbox_id, pid)

    async def _start(self, command: pb.Command) -> AsyncProcess:
        request = pb.StartProcessRequest(
            sandbox_id=self._sandbox_id, command=command, detach=self._detach
        )
        start_stream = self._transport.stream(request, pb.StartProcessResponse)
        if not self._detach:
            process = await self._started(start_stream)
            process._start_stream = start_stream
            return process
        async with aclosing(start_stream):
            process = await self._started(start_stream)
            # Reading to the end frees the connection for the next call.
            with suppress(errors.UnavailableError):
                await anext(start_stream, None)
        return process

    async def _started(self, start_stream: _StartStream) -> AsyncProcess:
        first = await anext(start_stream, None)
        if first is None or not first.event.HasField("started"):
            raise errors.GuestFaultError("The sandbox did not say whether the command started.")
        return self._handle(first.event.started)

    async def _run(
        self,
        command: pb.Command,
        stdin: runtime.Source | None,
        on_stdout: OnOutput | None,
        on_stderr: OnOutput | None,
        max_output: int,
    ) -> Result:
        command.open_stdin = stdin is not None
        request = pb.StartProcessRequest(sandbox_id=self._sandbox_id, command=command)
        input_failures: list[Exception] = []

        async def feed() -> None:
            assert stdin is not None
            try:
                await process.feed(stdin)
            except Exception as error:
                # Half an input must not pass for the whole of it.
                if process._taking_input:
                    input_failures.append(error)
                    await process._abandon()

        async with AsyncExitStack() as stack:
            start_stream = self._transport.stream(request, pb.StartProcessResponse)
            await stack.enter_async_context(aclosing(start_stream))
            process = await self._started(start_stream)
            process._start_stream = start_stream
            if stdin is not None:
                await stack.enter_async_context(runtime.concurrently(feed))
            try:
                result = await process.wait(
                    on_stdout=on_stdout, on_stderr=on_stderr, max_output=max_output
                )
            except BaseException as error:
                # A signal would wake a sandbox that was just suspended, or hit a rolled-back one.
                if not isinstance(error, errors.WrongStateError):
                    await process._abandon()
                raise
            finally:
                process._taking_input = False
        if input_failures:
            raise input_failures[0]
        return result
