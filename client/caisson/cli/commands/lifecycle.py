"""`pause`, `suspend`, `resume`, `rm`, `rollback` and `fork`."""

from concurrent.futures import ThreadPoolExecutor

import click

from caisson._sync.sandbox import Sandbox
from caisson.cli import options, output
from caisson.cli.batch import for_each
from caisson.errors import CaissonError

_BOOTS_AT_ONCE = 4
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
@click.argument("ids", metavar="[ID]...", nargs=-1)
@options.cold
@click.option("--lost", is_flag=True, help="Boot every lost sandbox from its disk.")
@options.wait
def resume(ids: tuple[str, ...], cold: bool, lost: bool, wait: float | None) -> None:
    """Wake paused or suspended sandboxes, or recover lost ones."""
    if bool(ids) == lost:
        raise click.UsageError("Give either the ids of sandboxes or --lost.")
    if lost:
        _recover_all(wait)
    else:
        for_each(ids, lambda each: _resume(Sandbox.connect(each), cold, wait))


def _resume(box: Sandbox, cold: bool, wait: float | None) -> None:
    box.resume(cold=cold, wait=wait, on_progress=output.note)


def _recover_all(wait: float | None) -> None:
    """Prints the id of each that runs again."""
    lost = Sandbox.list(states=["lost"])
    boxes = [box for box in lost if not box.info.recovering]
    if not lost:
        output.note("No sandbox is lost.")
    elif len(boxes) < len(lost):
        output.note(f"Leaving out {len(lost) - len(boxes)} that Caisson is recovering by itself.")
    pool = ThreadPoolExecutor(_BOOTS_AT_ONCE)
    boots = {box.id: pool.submit(_resume, box, True, wait) for box in reversed(boxes)}

    def await_boot(sandbox_id: str) -> None:
        try:
            boots[sandbox_id].result()
        except CaissonError:
            output.note(f"Sandbox {sandbox_id} was not recovered:")
            raise
        output.print_line(sandbox_id)

    try:
        for_each(boots, await_boot)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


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
@options.wait
def rollback(sandbox_id: str, snapshot: str | None, cold: bool, wait: float | None) -> None:
    """Take a sandbox's memory, disk and volumes back to a snapshot.

    The default is its last or, if it has none, the fork or snapshot that it was made from.
    """
    Sandbox.connect(sandbox_id).rollback(snapshot, cold=cold, wait=wait, on_progress=output.note)


@click.command()
@click.argument("sandbox_id", metavar="ID")
@click.option("-n", "--count", type=click.IntRange(1, 100), default=1, help="How many copies.")
@options.wait
def fork(sandbox_id: str, count: int, wait: float | None) -> None:
    """Make independent copies of a sandbox, processes and all, and print their ids."""
    for copy in Sandbox.connect(sandbox_id).fork(count, wait=wait, on_progress=output.note):
        output.print_line(copy.id)
