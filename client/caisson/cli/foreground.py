"""Runs a command in a sandbox as if it were this process: streams, signals and exit code."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import NoReturn

from caisson import errors
from caisson._sync.processes import Process
from caisson._sync.sandbox import Sandbox
from caisson._sync.sources import CHUNK_BYTES
from caisson.cli import output, terminal
from caisson.cli.signals import Interrupted, Signals, in_background

# As `timeout`, `env` and `docker run` have them.
TIMED_OUT, CAISSON_FAILED, NO_SUCH_PROGRAM = 124, 125, 127
_SIGHUP = 1
_RESIZING = threading.Lock()


@dataclass(frozen=True)
class Job:
    argv: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    cwd: str | None = None
    user: str | None = None
    timeout: float | None = None
    tty: bool = False
    no_stdin: bool = False


def exit_with(work: Callable[[Signals], int]) -> NoReturn:
    signals = Signals()
    try:
        with signals.handled():
            code = work(signals)
    except Interrupted as interruption:
        code = 128 + interruption.number
    except BrokenPipeError:
        raise
    except (errors.CaissonError, OSError, UnicodeError) as error:
        output.report(error)
        code = CAISSON_FAILED
    sys.exit(code)


def run_in_foreground(box: Sandbox, job: Job, signals: Signals) -> int:
    reads_stdin = not job.no_stdin and sys.stdin is not None and terminal.in_foreground()
    size = terminal.size()
    signals.hold()
    try:
        process = _start(box, job, reads_stdin, size)
    except errors.PathNotFoundError as error:
        output.report(error)
        return NO_SUCH_PROGRAM
    input_failures: list[Exception] = []
    try:
        with ExitStack() as stack:
            # An interactive shell ignores SIGTERM. What ends a terminal session is a hang-up.
            signals.forward(
                lambda number: process.signal(
                    _SIGHUP if job.tty and number == signal.SIGTERM else number
                )
            )
            stack.callback(signals.hold)
            if reads_stdin:
                if job.tty and os.isatty(0):
                    stack.enter_context(terminal.raw_mode(lambda: _resize(process)))
                    if terminal.size() != size:  # It changed while the command started.
                        _resize(process)
                threading.Thread(target=_feed, args=(process, input_failures), daemon=True).start()
            show_output(process)
    except BaseException as error:
        # After these, a signal would only wake the sandbox, or wait for the server again.
        if not isinstance(error, errors.WrongStateError | errors.UnavailableError):
            with suppress(errors.CaissonError):
                process.kill()
        raise
    if input_failures:
        raise input_failures[0]
    return exit_code(process)


def show_output(process: Process) -> None:
    for chunk in process.output():
        stream = (sys.stdout if chunk.stream == "stdout" else sys.stderr).buffer
        stream.write(chunk.data)
        stream.flush()


def exit_code(process: Process) -> int:
    """Also says what the code alone would not."""
    assert process.exit
    if process.skipped:
        output.note(f"{process.skipped} bytes of output are missing: they were cut from the log.")
    if process._output_unfinished:
        command = f"caisson logs {process.sandbox_id} {process.pid}"
        output.note(f"A filter of the output was still at work. `{command}` shows the rest.")
    if process.exit.timed_out:
        output.note("The command timed out, and was killed.")
        return TIMED_OUT
    if process.exit.out_of_memory:
        output.note(
            "The command ran out of memory: a process was killed. Use a larger --memory, or "
            f"`caisson resize {process.sandbox_id} --memory SIZE --cold`."
        )
    # The guest chooses the code, and 256 must not come out as success.
    return process.exit.code if 0 <= process.exit.code <= 255 else 255


def _start(box: Sandbox, job: Job, reads_stdin: bool, size: os.terminal_size) -> Process:
    processes = box.processes._attached()
    if not job.tty:
        return processes.start(
            job.argv,
            env=job.env,
            cwd=job.cwd,
            user=job.user,
            timeout=job.timeout,
            open_stdin=reads_stdin,
        )
    process = processes.start_terminal(
        job.argv,
        columns=size.columns,
        rows=size.lines,
        env=job.env,
        cwd=job.cwd,
        user=job.user,
        timeout=job.timeout,
    )
    if not reads_stdin:
        process.feed(b"")
    return process


def _resize(process: Process) -> None:
    def send() -> None:
        # One at a time, or an earlier size could arrive last.
        with _RESIZING:
            process.resize(*terminal.size())

    in_background(send)


def _stdin() -> Iterator[bytes]:
    # Unbuffered: a thread that holds sys.stdin's lock would make Python abort as it exits.
    while chunk := os.read(0, CHUNK_BYTES):
        yield chunk


def _feed(process: Process, failures: list[Exception]) -> None:
    try:
        process.feed(_stdin())
    except (errors.CaissonError, OSError) as error:
        # Half an input must not pass for the whole of it.
        if not process.exit:
            failures.append(error)
            with suppress(errors.CaissonError):
                process.kill()
