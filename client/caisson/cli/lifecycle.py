"""`pause`, `suspend`, `resume`, `rm`, `rollback` and `fork`."""

import click

from caisson._sync.sandbox import Sandbox
from caisson.cli import options, output
from caisson.cli.each import for_each

_ids = click.argument("ids", metavar="ID...", nargs=-1, required=True)


@click.command()
@_ids
def pause(ids: tuple[str, ...]) -> None:
    """Stop sandboxes' CPUs, keeping their memory on the worker. Using one wakes it."""
    for_each(ids, lambda each: Sandbox.connect(each).pause())


@click.command()
@_ids
def suspend(ids: tuple[str, ...]) -> None:
    """Store sandboxes durably and free their worker. Using one wakes it."""
    for_each(ids, lambda each: Sandbox.connect(each).suspend())


@click.command()
@_ids
@options.cold
def resume(ids: tuple[str, ...], cold: bool) -> None:
    """Wake paused or suspended sandboxes."""
    for_each(ids, lambda each: Sandbox.connect(each).resume(cold=cold))


@click.command()
@_ids
@click.option(
    "--discard-volume-changes",
    "discard",
    is_flag=True,
    help="Leave their volumes as they were when last saved.",
)
def rm(ids: tuple[str, ...], discard: bool) -> None:
    """Delete sandboxes. Their snapshots and volumes stay."""
    for_each(ids, lambda each: Sandbox.connect(each).delete(discard_volume_changes=discard))


@click.command()
@click.argument("sandbox_id", metavar="ID")
@click.argument("snapshot", required=False)
@options.cold
def rollback(sandbox_id: str, snapshot: str | None, cold: bool) -> None:
    """Take a sandbox's memory and disk back to a snapshot, by default its last."""
    Sandbox.connect(sandbox_id).rollback(snapshot, cold=cold)


@click.command()
@click.argument("sandbox_id", metavar="ID")
@click.option("-n", "--count", type=click.IntRange(1, 100), default=1, help="How many copies.")
def fork(sandbox_id: str, count: int) -> None:
    """Make independent copies of a sandbox, processes and all, and print their ids."""
    for copy in Sandbox.connect(sandbox_id).fork(count):
        output.print_line(copy.id)
