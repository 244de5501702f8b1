"""`volume`."""

import click

from caisson._sync.client import Client
from caisson.cli import options, output
from caisson.cli.batch import for_each


@click.group()
def volume() -> None:
    """Manage disks that outlive sandboxes. Attach one with --volume NAME:/PATH."""


@volume.command()
@click.argument("name")
@click.option("--size", type=options.SIZE, help="Its size (1G). Only what is written takes space.")
def create(name: str, size: int | None) -> None:
    """Make an empty volume and print its name."""
    output.print_line(Client.default().volumes.create(name, size=size).name)


@volume.command()
@output.json_option
def ls(as_json: bool) -> None:
    """List volumes, newest first."""
    volumes = Client.default().volumes.list()
    if as_json:
        output.print_json(volumes)
        return
    rows = []
    for each in volumes:
        size, age = output.size_text(each.size_mib << 20), output.age_text(each.create_time)
        rows.append([each.name, size, each.writer_id, ",".join(each.reader_ids), age])
    output.print_table(["NAME", "SIZE", "WRITER", "READERS", "AGE"], rows)


@volume.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
def save(names: tuple[str, ...]) -> None:
    """Store what volumes' writers have written so far, for new readers. No rollback undoes it."""
    for_each(names, Client.default().volumes.save)


@volume.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
def rm(names: tuple[str, ...]) -> None:
    """Delete volumes that no sandbox has attached."""
    for_each(names, Client.default().volumes.delete)
