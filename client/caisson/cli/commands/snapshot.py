"""`snapshot`, which takes one unless it is told to `ls`, `rm` or `prune`."""

import click

from caisson._sync.client import Client
from caisson._sync.sandbox import Sandbox
from caisson.cli import options, output
from caisson.cli.batch import for_each
from caisson.records import Snapshot


class _CreatesByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0] not in (*self.commands, *ctx.help_option_names):
            args = ["create", *args]
        return super().parse_args(ctx, args)


@click.group(cls=_CreatesByDefault, subcommand_metavar="ID [--name NAME] | COMMAND [ARGS]...")
def snapshot() -> None:
    """Snapshot a sandbox and print the snapshot's id; or list, delete or prune snapshots."""


@snapshot.command()
@click.argument("sandbox_id", metavar="ID")
@click.option("--name", help="A name to use in place of the id, also with --template.")
@click.option("--lifetime", type=options.DURATION, help="Delete it when it is this old.")
def create(sandbox_id: str, name: str | None, lifetime: float | None) -> None:
    """Snapshot a sandbox. The word `create` can be left out."""
    output.print_line(Sandbox.connect(sandbox_id).snapshot(name, lifetime=lifetime).id)


@snapshot.command()
@click.argument("sandbox_id", metavar="[ID]", required=False)
@output.json_option
def ls(sandbox_id: str | None, as_json: bool) -> None:
    """List all snapshots, or one sandbox's, newest first."""
    _show(Client.default().snapshots.list(sandbox_id), as_json)


def _show(snapshots: list[Snapshot], as_json: bool) -> None:
    if as_json:
        output.print_json(snapshots)
        return
    rows = []
    for each in snapshots:
        stored, age = output.size_text(each.stored_bytes), output.age_text(each.create_time)
        name = "(salvaged)" if each.salvaged else each.name
        ends = output.time_text(each.end_time) if each.end_time else ""
        rows.append([each.id, name, each.sandbox_id, each.template, stored, age, ends])
    output.print_table(["ID", "NAME", "SANDBOX", "TEMPLATE", "STORED", "AGE", "ENDS"], rows)


@snapshot.command()
@click.argument("snapshots", metavar="SNAPSHOT...", nargs=-1, required=True)
def rm(snapshots: tuple[str, ...]) -> None:
    """Delete snapshots, by name or id."""
    for_each(snapshots, Client.default().snapshots.delete)


@snapshot.command()
@click.argument("sandbox_id", metavar="[ID]", required=False)
@click.option("--older-than", type=options.DURATION, help="Only those older than this.")
@click.option(
    "--keep", type=click.IntRange(min=0), metavar="N", help="Spare each sandbox's newest N."
)
@click.option("--named", is_flag=True, help="Also those that have a name.")
@click.option("--dry-run", is_flag=True, help="List them, and delete nothing.")
@output.json_option
def prune(
    sandbox_id: str | None,
    older_than: float | None,
    keep: int | None,
    named: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Delete old snapshots, of all sandboxes or of one, and list them."""
    if older_than is None and keep is None:
        raise click.UsageError("Say which to prune: --older-than, --keep, or both.")
    chosen = Client.default().snapshots.prune(
        sandbox_id, older_than=older_than, keep=keep, named=named, dry_run=dry_run
    )
    _show(chosen, as_json)
    output.note(f"{'Would delete' if dry_run else 'Deleted'} {len(chosen)}.")
