"""The `caisson` command. Each subcommand's module is imported only when it is used."""

import importlib
import os
import sys
from typing import Any

import click

from caisson.cli.output import CLOSED_PIPE, report
from caisson.errors import CaissonError

# Sections of the help, each with its commands: where one is defined, and what it is for.
SECTIONS = {
    "Work in a sandbox": {
        "run": ("caisson.cli.execute:run", "Run a command in a fresh sandbox, then delete it"),
        "create": ("caisson.cli.sandboxes:create", "Start a sandbox and print its id"),
        "exec": ("caisson.cli.execute:exec_", "Run a command in a sandbox"),
        "shell": ("caisson.cli.execute:shell", "Open a shell in a sandbox"),
        "ps": ("caisson.cli.processes:ps", "List the commands running in a sandbox"),
        "logs": ("caisson.cli.processes:logs", "Show the output of commands so far"),
        "attach": ("caisson.cli.processes:attach", "Follow the output of a detached command"),
        "cp": ("caisson.cli.copy:cp", "Copy a file or folder into or out of a sandbox"),
        "forward": ("caisson.cli.ports:forward", "Reach a sandbox's TCP port from this machine"),
        "url": ("caisson.cli.ports:url", "Print a link to a web server in a sandbox"),
        "link": ("caisson.cli.ports:link", "List and revoke those links"),
        "ls": ("caisson.cli.listing:ls", "List sandboxes"),
        "inspect": ("caisson.cli.sandboxes:inspect", "Describe a sandbox"),
        "events": ("caisson.cli.sandboxes:events", "Show changes to sandboxes"),
        "update": ("caisson.cli.sandboxes:update", "Change a sandbox's policy, timers or ports"),
        "rm": ("caisson.cli.lifecycle:rm", "Delete sandboxes"),
        "mcp": ("caisson.cli.mcp:mcp", "Give a model sandboxes, as an MCP server"),
    },
    "Keep state": {
        "pause": ("caisson.cli.lifecycle:pause", "Stop a sandbox's CPUs, keeping its memory"),
        "suspend": ("caisson.cli.lifecycle:suspend", "Store a sandbox and free its worker"),
        "resume": ("caisson.cli.lifecycle:resume", "Wake a paused or suspended sandbox"),
        "snapshot": ("caisson.cli.snapshot:snapshot", "Take, list and delete snapshots"),
        "rollback": ("caisson.cli.lifecycle:rollback", "Take a sandbox back to a snapshot"),
        "fork": ("caisson.cli.lifecycle:fork", "Copy a sandbox, processes and all"),
        "volume": ("caisson.cli.volume:volume", "Manage disks that outlive sandboxes"),
        "template": ("caisson.cli.template:template", "List and build templates"),
    },
    "Control access": {
        "secret": ("caisson.cli.secret:secret", "Manage secrets that sandboxes use but never see"),
        "policy": ("caisson.cli.policy:policy", "Explain and suggest network policies"),
        "audit": ("caisson.cli.audit:audit", "Read and verify the audit log"),
        "scope": ("caisson.cli.scope:scope", "Manage scopes, their ceilings and their limits"),
        "usage": ("caisson.cli.usage:usage", "Show what scopes hold and have used"),
        "key": ("caisson.cli.key:key", "Manage API keys"),
    },
    "Operate Caisson": {
        "up": ("caisson_host.commands.installation:up", "Start Caisson on this machine"),
        "down": (
            "caisson_host.commands.installation:down",
            "Suspend what is running, and stop Caisson",
        ),
        "doctor": (
            "caisson_host.commands.installation:doctor",
            "Check this machine, and name each fix",
        ),
        "env": ("caisson_host.commands.installation:env", "Print the variables that clients need"),
        "worker": ("caisson.cli.worker:worker", "Manage the machines that run sandboxes"),
        "cluster": ("caisson_host.commands.cluster:cluster", "Set up a cluster of machines"),
        "console": ("caisson.cli.console:console", "Open the web console, signed in"),
        "store": ("caisson_host.commands.store:store", "Move the snapshot store into a bucket"),
        "serve": ("caisson_host.commands.installation:serve", "Run one service"),
        "bench": ("caisson_bench.command:bench", "Measure Caisson against its baselines"),
    },
}
COMMANDS = {name: entry[0] for section in SECTIONS.values() for name, entry in section.items()}
# Only the systemd units call these.
_HIDDEN = {"reset-unit": "caisson_host.commands.unit:reset_unit"}
# Optional parts of httpx that are slow to import, and that it takes wherever rich and h2 are
# installed: a command line of its own, and HTTP/2.
_UNUSED_MODULES = ("httpx._main", "httpcore._sync.http2", "httpcore._async.http2")


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if not (target := COMMANDS.get(cmd_name) or _HIDDEN.get(cmd_name)):
            if not ctx.resilient_parsing:
                import difflib

                nearest = difflib.get_close_matches(cmd_name, COMMANDS, 1)
                hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
                ctx.fail(f"No such command {cmd_name!r}.{hint}")
            return None
        module, _, name = target.partition(":")
        command: click.Command = getattr(importlib.import_module(module), name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, section in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{name:8}", entry[1]) for name, entry in section.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            # Python flushes stdout on its way out, and would complain again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(CLOSED_PIPE)
        except KeyboardInterrupt:
            ctx.exit(130)
        except (CaissonError, OSError, UnicodeError) as error:
            report(error)
            ctx.exit(1)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="caisson", message="caisson %(version)s")
def caisson() -> None:
    """Run untrusted code in microVM sandboxes.

    Try: caisson run -- python3 -c 'print(6*7)'
    """


def main() -> None:
    for name in _UNUSED_MODULES:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    # On Windows, click would otherwise expand wildcards and variables meant for the sandbox.
    caisson(prog_name="caisson", windows_expand_args=False)
