"""`caisson store`. Only `copy` runs on the host that has the store; the others call the api."""

import time
from collections.abc import Callable
from pathlib import Path

import click

from caisson._sync.client import Client
from caisson.cli import output
from caisson.records.store import Dependent, StoreOutcome, StoreProgress
from caisson_host.commands.installation import config_option, on_server

# Apart from 1, so that a script can tell damage from a call that failed, and 2, which is click's.
DAMAGED = 3
_PROGRESS_SECONDS = 5


@click.group()
def store() -> None:
    """Work on the snapshot store. See docs/operating/bucket.md."""


@store.command()
@config_option
def copy(config: Path | None) -> None:
    """Copy this host's own store into the bucket at store.url. It can be run again."""
    with on_server(config):
        from caisson_host.services.store import copy_to_bucket
        from caisson_lib.settings import load_settings

        copy_to_bucket(load_settings())


@store.command()
@output.json_option
def verify(as_json: bool) -> None:
    """Read and authenticate all that is stored, and name what any damage affects.

    Exits with 0 if the store is whole, 3 if it is damaged, and 1 if it could not be checked.
    """
    outcome = Client.default().store.verify(_reporter("Checked"))
    done = outcome.progress
    summary = f"Objects checked: {done.objects}. Read: {output.size_text(done.bytes)}."
    _finish(outcome, summary, "Restore them from a backup, or delete what they affect.", as_json)


@store.command()
@output.json_option
def upgrade(as_json: bool) -> None:
    """Encrypt what earlier releases stored. Sandboxes run on, and it can be run again.

    Exits with 0 if all is encrypted, 3 if damaged objects were left, and 1 if it was cut short.
    """
    outcome = Client.default().store.upgrade(_reporter("Upgraded"))
    done = outcome.progress
    summary = f"Objects encrypted: {done.objects}. Written: {output.size_text(done.bytes)}."
    fix = "They stay unencrypted. Restore them and run this again, or delete what they affect."
    _finish(outcome, summary, fix, as_json)


def _reporter(verb: str) -> Callable[[StoreProgress], None]:
    shown = time.monotonic()

    def report(progress: StoreProgress) -> None:
        nonlocal shown
        if time.monotonic() - shown >= _PROGRESS_SECONDS:
            shown, size = time.monotonic(), output.size_text(progress.bytes)
            output.note(f"{verb} {progress.objects} of {progress.total_objects} objects, {size}")

    return report


def _dependent_text(each: Dependent) -> str:
    name = f" ({each.name})" * bool(each.name)
    return f"{each.kind} {each.id}{name} in scope {each.scope or '/'}"


def _finish(outcome: StoreOutcome, summary: str, fix: str, as_json: bool) -> None:
    if as_json:
        output.print_json(outcome)
    else:
        for damage in outcome.damage:
            output.print_line(f"{damage.object_id}: {damage.problem}")
            affected = [*map(_dependent_text, damage.affects)]
            for text in affected or ["no sandbox, snapshot, volume or template"]:
                output.print_line(f"  affects {text}")
        output.print_line(f"{summary} Damaged: {len(outcome.damage)}.")
    if outcome.damage:
        output.note(f"Some objects are damaged. {fix}")
        raise click.exceptions.Exit(DAMAGED)
