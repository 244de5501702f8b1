"""`ps`, `logs` and `attach`."""

import shlex
import sys

import click

from caisson._sync.sandbox import Sandbox
from caisson.cli import output
from caisson.cli.foreground import exit_code, exit_with, show_output
from caisson.cli.signals import Signals
from caisson.records import ProcessInfo


@click.command()
@click.argument("sandbox_id", metavar="ID")
@click.option("-a", "--all", "everything", is_flag=True, help="Include those that lately ended.")
@output.json_option
def ps(sandbox_id: str, everything: bool, as_json: bool) -> None:
    """List the commands that Caisson started in a sandbox, waking it if it sleeps."""
    found = Sandbox.connect(sandbox_id).processes.list()
    processes = [process for process in found if everything or not process.exit]
    if as_json:
        output.print_json(processes)
    else:
        output.print_table(["PID", "STATE", "USER", "COMMAND"], map(_row, processes))


def _row(process: ProcessInfo) -> list[object]:
    state = "running"
    if process.exit:
        state = "timed out" if process.exit.timed_out else f"exit {process.exit.code}"
    return [process.pid, state, process.user, shlex.join(process.argv)]


@click.command()
@click.argument("sandbox_id", metavar="ID")
@click.argument("pid", type=click.IntRange(1, 2**32 - 1), required=False)
@click.option("-f", "--follow", is_flag=True, help="Go on showing output as it comes.")
def logs(sandbox_id: str, pid: int | None, follow: bool) -> None:
    """Show a command's output so far, with what its background jobs have written since it ended.

    Without a PID, shows that of every command in `caisson ps --all` but terminals, each under a
    title on stderr.
    """
    processes = Sandbox.connect(sandbox_id).processes
    source = processes if pid is None else processes._handle(pid)
    latest = pid
    for entry in source.stream_logs(follow=follow):
        if entry.pid != latest:
            latest = entry.pid
            output.note(f"process {entry.pid}: {entry.title}")
        if entry.stream == "skipped":
            output.note(f"{entry.skipped} bytes were cut from the log here.")
        else:
            stream = (sys.stdout if entry.stream == "stdout" else sys.stderr).buffer
            stream.write(entry.data)
            stream.flush()


@click.command()
@click.argument("sandbox_id", metavar="ID")
@click.argument("pid", type=click.IntRange(min=1))
def attach(sandbox_id: str, pid: int) -> None:
    """Show a command's output from its start, and exit with its code once it ends.

    Ctrl-C leaves the command running.
    """

    def work(_: Signals) -> int:
        process = Sandbox.connect(sandbox_id).processes.attach(pid)
        show_output(process)
        return exit_code(process)

    exit_with(work)
