"""`snapshot`, which takes one unless it is told to `ls` or `rm`."""

import click

from caisson._sync.client import Client
from caisson._sync.sandbox import Sandbox
from caisson.cli import output
from caisson.cli.batch import for_each


class _CreatesByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0] not in (*self.commands, *ctx.help_option_names):
            args = ["create", *args]
        return super().parse_args(ctx, args)


@click.group(cls=_CreatesByDefault, subcommand_metavar="ID [--name NAME] | COMMAND [ARGS]...")
def snapshot() -> None:
    """Snapshot a sandbox and print the snapshot's id; or list or delete snapshots."""


@snapshot.command()
@click.argument("sandbox_id", metavar="ID")
@click.option("--name", help="A name to use in place of the id, also with --template.")
def create(sandbox_id: str, name: str | None) -> None:
    """Snapshot a sandbox. The word `create` can be left out."""
    output.print_line(Sandbox.connect(sandbox_id).snapshot(name).id)


@snapshot.command()
@click.argument("sandbox_id", metavar="[ID]", required=False)
@output.json_option
def ls(sandbox_id: str | None, as_json: bool) -> None:
    """List all snapshots, or one sandbox's, newest first."""
    snapshots = Client.default().snapshots.list(sandbox_id)
    if as_json:
        output.print_json(snapshots)
        return
    rows = []
    for each in snapshots:
        stored, age = output.size_text(each.stored_bytes), output.age_text(each.create_time)
        rows.append([each.id, each.name, each.sandbox_id, each.template, stored, age])
    output.print_table(["ID", "NAME", "SANDBOX", "TEMPLATE", "STORED", "AGE"], rows)


@snapshot.command()
@click.argument("snapshots", metavar="SNAPSHOT...", nargs=-1, required=True)
def rm(snapshots: tuple[str, ...]) -> None:
    """Delete snapshots, by name or id."""
    for_each(snapshots, Client.default().snapshots.delete)
