"""`mcp`."""

import asyncio
from typing import Any

import click

from caisson._signal_wakeup import prompt_handlers
from caisson.cli import options, output

_DEFAULTS = {"template": "code-interpreter-v1", "idle_suspend": "15m"}


@click.command()
@options.creation
@click.option(
    "--max-sandboxes",
    type=click.IntRange(1, 100),
    default=8,
    metavar="N",
    help="How many may be awake at once (8).",
)
@click.option(
    "--max-output",
    type=click.IntRange(1000, 1_000_000),
    default=20_000,
    metavar="N",
    help="Characters of output in one reply (20000).",
)
@click.option(
    "--max-wait",
    type=options.DURATION,
    default="25s",
    help="A call that takes longer goes on as a job (25s). Keep it below the client's timeout.",
)
def mcp(max_sandboxes: int, max_output: int, max_wait: float, **creation: Any) -> None:
    """Give a model sandboxes, as an MCP server on stdin and stdout.

    The options hold for every sandbox, and the model cannot change them. Here the template is
    code-interpreter-v1 and --idle-suspend is 15m, unless they are given.
    """
    try:
        from caisson._mcp.stdio import serve
    except ImportError as error:
        raise click.ClickException(
            f"`caisson mcp` needs the `mcp` extra ({error}). Install caisson[mcp], as in "
            "`pip install '.[mcp]'` in a clone."
        ) from None
    creation |= {name: value for name, value in _DEFAULTS.items() if creation[name] is None}
    creation["on_progress"] = output.note
    with prompt_handlers():
        asyncio.run(serve(creation, max_sandboxes, max_output, max_wait or None))
