"""The `caisson` command. Each subcommand's module is imported only when it is used.

The server's packages add commands, which only this module names.
"""

import importlib
import os
import sys
from typing import Any

import click

from caisson.cli.output import CLOSED_PIPE, report
from caisson.errors import CaissonError

_HOST = "caisson_host.commands.installation"
# Sections of the help, each with its commands: where one is defined, and what it is for.
SECTIONS = {
    "Work in a sandbox": {
        "run": (".execute:run", "Run a command in a fresh sandbox, then delete it"),
        "create": (".sandboxes:create", "Start a sandbox and print its id"),
        "exec": (".execute:exec_", "Run a command in a sandbox"),
        "shell": (".execute:shell", "Open a shell in a sandbox"),
        "ps": (".processes:ps", "List the commands running in a sandbox"),
        "logs": (".processes:logs", "Show the output of commands so far"),
        "attach": (".processes:attach", "Follow the output of a detached command"),
        "cp": (".copy:cp", "Copy a file or folder into or out of a sandbox"),
        "forward": (".ports:forward", "Reach a sandbox's TCP port from this host"),
        "url": (".ports:url", "Print a link to a web server in a sandbox"),
        "link": (".ports:link", "List and revoke those links"),
        "ls": (".listing:ls", "List sandboxes"),
        "queue": (".queue:queue", "List the calls that wait for room"),
        "inspect": (".sandboxes:inspect", "Describe a sandbox"),
        "events": (".sandboxes:events", "Show changes to sandboxes"),
        "update": (".sandboxes:update", "Change a sandbox's policy, timers or ports"),
        "resize": (".resize:resize", "Change a sandbox's CPUs, memory or disk"),
        "rm": (".lifecycle:rm", "Delete sandboxes"),
        "mcp": (".mcp:mcp", "Give a model sandboxes, as an MCP server"),
    },
    "Keep state": {
        "pause": (".lifecycle:pause", "Stop a sandbox's CPUs, keeping its memory"),
        "suspend": (".lifecycle:suspend", "Store a sandbox and free its worker"),
        "resume": (".lifecycle:resume", "Wake a paused or suspended sandbox"),
        "snapshot": (".snapshot:snapshot", "Take, list and delete snapshots"),
        "rollback": (".lifecycle:rollback", "Take a sandbox back to a snapshot"),
        "fork": (".lifecycle:fork", "Copy a sandbox, processes and all"),
        "volume": (".volume:volume", "Manage disks that outlive sandboxes"),
        "recording": (".recording:recording", "List and delete stored downloads"),
        "template": (".template:template", "List and build templates"),
    },
    "Control access": {
        "secret": (".secret:secret", "Manage secrets that sandboxes use but never see"),
        "policy": (".policy:policy", "Explain and suggest network policies"),
        "audit": (".audit:audit", "Read and verify the audit log"),
        "scope": (".scope:scope", "Manage scopes, their ceilings and their limits"),
        "usage": (".usage:usage", "Show what scopes hold and have used"),
        "key": (".key:key", "Manage API keys"),
    },
    "Operate Caisson": {
        "up": (f"{_HOST}:up", "Start Caisson on this host"),
        "down": (f"{_HOST}:down", "Suspend what is running, and stop Caisson"),
        "doctor": (f"{_HOST}:doctor", "Check this host, and name each fix"),
        "env": (f"{_HOST}:env", "Print the variables that clients need"),
        "worker": (".worker:worker", "Manage the hosts that run sandboxes"),
        "cluster": ("caisson_host.commands.cluster:cluster", "Set up a cluster of hosts"),
        "console": (".console:console", "Open the web console, signed in"),
        "store": ("caisson_host.commands.store:store", "Verify, encrypt or move the store"),
        "root-key": ("caisson_host.commands.root_key:root_key", "Save the key that backups need"),
        "serve": (f"{_HOST}:serve", "Run one service"),
        "bench": ("caisson_bench.command:bench", "Measure Caisson against its baselines"),
    },
}
COMMANDS = {name: entry[0] for section in SECTIONS.values() for name, entry in section.items()}
# Only the systemd units call these.
_HIDDEN = {"reset-unit": "caisson_host.commands.unit:reset_unit"}
# Optional parts of httpx that are slow to import, and that it takes wherever rich and h2 are
# installed: a command line of its own, and HTTP/2.
_UNUSED_MODULES = ("httpx._main", "httpcore._sync.http2", "httpcore._async.http2")


def _load(target: str) -> Any:
    module, _, name = target.partition(":")
    return getattr(importlib.import_module(module, "caisson.cli.commands"), name)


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
        command: click.Command = _load(target)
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
@click.pass_context
def caisson(ctx: click.Context) -> None:
    """Run untrusted code in microVM sandboxes.

    Try: caisson run -- python3 -c 'print(6*7)'
    """
    # For `run`, which starts the installation on this host if need be.
    ctx.obj = lambda: _load(f"{_HOST}:ensure_running")()


def main() -> None:
    for name in _UNUSED_MODULES:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    # On Windows, click would otherwise expand wildcards and variables meant for the sandbox.
    caisson(prog_name="caisson", windows_expand_args=False)
