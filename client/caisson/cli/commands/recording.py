"""`recording`."""

import click

from caisson._sync.client import Client
from caisson.cli import output
from caisson.cli.batch import for_each


@click.group()
def recording() -> None:
    """Manage stored downloads. Make one with --record NAME, and use it with --replay NAME."""


@recording.command()
@output.json_option
def ls(as_json: bool) -> None:
    """List recordings, newest first."""
    recordings = Client.default().recordings.list()
    if as_json:
        output.print_json(recordings)
        return
    rows = []
    for each in recordings:
        size, age = output.size_text(each.size_bytes), output.age_text(each.create_time)
        rows.append([each.id, each.name, each.scope or "/", each.responses, size, age])
    output.print_table(["ID", "NAME", "SCOPE", "RESPONSES", "SIZE", "AGE"], rows)


@recording.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
def rm(names: tuple[str, ...]) -> None:
    """Delete recordings, by name or id."""
    for_each(names, Client.default().recordings.delete)
