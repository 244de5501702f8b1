"""`run`, `exec` and `shell`."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import click

from caisson._sync.sandbox import Sandbox
from caisson.cli import options, output
from caisson.cli.foreground import CAISSON_FAILED, Job, exit_with, run_in_foreground
from caisson.cli.lease import leased_sandbox
from caisson.cli.signals import Signals

_VARIABLE = re.compile(r"\$(?:\{(\w+)\}|(\w+))", re.ASCII)
_JOB_OPTIONS = ("cwd", "user", "timeout", "tty", "no_stdin")
_command = click.argument("argv", metavar="-- CMD [ARG]...", nargs=-1, required=True)


def expand(argv: Sequence[str], names: Iterable[str], look_up: Callable[[str], str]) -> list[str]:
    """Replaces `$NAME` and `${NAME}` for these names alone. Every other `$` stays as typed."""
    used = {braced or bare for word in argv for braced, bare in _VARIABLE.findall(word)}
    values = {name: look_up(name) for name in used.intersection(names)}
    return [_VARIABLE.sub(lambda use: values.get(use[1] or use[2], use[0]), word) for word in argv]


def _with_placeholders(box: Sandbox, argv: Sequence[str]) -> list[str]:
    def placeholder(name: str) -> str:
        return box.run(["printenv", name], check=True).stdout.removesuffix("\n")

    return expand(argv, box.info.secrets, placeholder)


class _IdThenCommand(click.Command):
    """Takes options on either side of the id. From the command's first word on, all is its own."""

    allow_interspersed_args = False

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        before, rest = self._leading_options(ctx, args)
        after, command = self._leading_options(ctx, rest[1:])
        return super().parse_args(ctx, [*before, *after, "--", *rest[:1], *command])

    def _leading_options(self, ctx: click.Context, words: list[str]) -> tuple[list[str], list[str]]:
        known = click.Command(None, params=[p for p in self.params if isinstance(p, click.Option)])
        _, rest, _ = known.make_parser(ctx).parse_args(list(words))
        leading = words[: len(words) - len(rest)]
        return leading[:-1] if leading[-1:] == ["--"] else leading, rest


@click.command(context_settings={"allow_interspersed_args": False})
@options.creation
@options.execution
@_command
@click.pass_obj
def run(ensure_running: Callable[[], None], /, argv: tuple[str, ...], **creation: Any) -> None:
    """Run a command in a fresh sandbox, then delete the sandbox.

    Stdin, stdout, stderr, signals and the exit code pass through. In the arguments, $NAME and
    ${NAME} become the placeholder of each --secret NAME. Starts Caisson here if need be.
    """
    settings = {name: creation.pop(name) for name in _JOB_OPTIONS}
    if not os.environ.get("CAISSON_URL", "").strip():
        try:
            ensure_running()
        except click.ClickException as error:
            error.show()
            sys.exit(CAISSON_FAILED)

    def work(signals: Signals) -> int:
        with leased_sandbox(creation, signals) as box:
            return run_in_foreground(box, Job(_with_placeholders(box, argv), **settings), signals)

    exit_with(work)


@click.command("exec", cls=_IdThenCommand)
@click.argument("sandbox_id", metavar="ID")
@options.env
@options.execution
@click.option("-d", "--detach", is_flag=True, help="Leave it running, and print its pid.")
@_command
def exec_(sandbox_id: str, argv: tuple[str, ...], detach: bool, **settings: Any) -> None:
    """Run a command in a sandbox, waking the sandbox if it sleeps.

    Stdin, stdout, stderr, signals and the exit code pass through. In the arguments, $NAME and
    ${NAME} become the placeholder of each of the sandbox's secrets.
    """
    if detach and settings["tty"]:
        raise click.UsageError("Give --detach or --tty, not both.")

    def work(signals: Signals) -> int:
        box = Sandbox.connect(sandbox_id)
        job = Job(_with_placeholders(box, argv), **settings)
        with box.client.queue._waking(box.id, box.info.state, output.note):
            if not detach:
                return run_in_foreground(box, job, signals)
            process = box.processes.start(
                job.argv, env=job.env, cwd=job.cwd, user=job.user, timeout=job.timeout
            )
        output.print_line(str(process.pid))
        return 0

    exit_with(work)


@click.command()
@click.argument("sandbox_id", metavar="ID")
@options.env
@options.identity
def shell(sandbox_id: str, **settings: Any) -> None:
    """Open a shell in a sandbox. If stdin is not a terminal, the shell reads a script from it."""
    job = Job(["/bin/bash", "-l"], tty=os.isatty(0), **settings)

    def work(signals: Signals) -> int:
        box = Sandbox.connect(sandbox_id)
        with box.client.queue._waking(box.id, box.info.state, output.note):
            return run_in_foreground(box, job, signals)

    exit_with(work)
