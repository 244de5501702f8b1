"""`key`."""

from datetime import UTC, datetime

import click

from caisson._sync.client import Client
from caisson.cli import options, output
from caisson.cli.batch import for_each
from caisson.records.vault import Key, Role


@click.group()
def key() -> None:
    """Manage API keys."""


@key.command()
@click.argument("name", default="")
@click.option(
    "--role",
    type=click.Choice(["read", "use", "admin"], case_sensitive=False),
    default="use",
    help="Read records, use sandboxes (the default), or also manage secrets, scopes and keys.",
)
@options.scope
@click.option("--expires-in", type=options.DURATION, help="End it after this long, such as 30d.")
@output.json_option
def create(
    name: str, role: Role, scope: str | None, expires_in: float | None, as_json: bool
) -> None:
    """Issue a key and print it, this once."""
    issued = Client.default().keys.create(name, role=role, scope=scope, expires_in=expires_in)
    if as_json:
        output.print_json(issued)
        return
    output.print_line(issued.token)
    output.note(f"Its id is {issued.key.id}. The key cannot be shown again.")


def _state(each: Key) -> str:
    if each.revoke_time:
        return "revoked"
    if each.expire_time is None:
        return "active"
    ended = each.expire_time <= datetime.now(UTC)
    return "expired" if ended else f"until {output.time_text(each.expire_time)}"


@key.command()
@options.scope
@output.json_option
def ls(scope: str | None, as_json: bool) -> None:
    """List keys, newest first."""
    keys = Client.default().keys.list(scope=scope)
    if as_json:
        output.print_json(keys)
        return
    rows = [
        [k.id, k.name, k.scope or "/", k.role, _state(k), output.age_text(k.create_time)]
        for k in keys
    ]
    output.print_table(["ID", "NAME", "SCOPE", "ROLE", "STATE", "AGE"], rows)


@key.command()
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@click.option("--keep-issued", is_flag=True, help="Leave the keys that they issued.")
def revoke(ids: tuple[str, ...], keep_issued: bool) -> None:
    """End keys, their tokens, and the keys that they issued."""

    def end(key_id: str) -> None:
        if issued := Client.default().keys.revoke(key_id, keep_issued=keep_issued):
            output.note(f"Keys that descend from {key_id} were revoked with it: {issued}.")

    for_each(ids, end)


key.add_command(revoke, "rm")
