"""`secret`."""

import sys
from typing import Any

import click

from caisson._sync.client import Client
from caisson.cli import options, output, vault_options
from caisson.cli.batch import for_each
from caisson.errors import InvalidArgumentError
from caisson.records.vault import Secret

_MAX_INPUT_BYTES = 1 << 16
# click would repeat a stray argument in its error, and here that is likely to be the value.
_TAKES_A_VALUE = {"allow_extra_args": True}


@click.group()
def secret() -> None:
    """Manage secrets. A sandbox given --secret NAME sees only a placeholder in $NAME."""


def _read_value(name: str) -> str:
    if click.get_current_context().args or "=" in name:
        raise click.UsageError(
            "The value comes from stdin, so that it stays out of shell history and process lists: "
            'printf %s "$VALUE" | caisson secret set NAME --host HOST'
        )
    if sys.stdin.isatty():
        return str(click.prompt("Value", hide_input=True, err=True))
    data = sys.stdin.buffer.read(_MAX_INPUT_BYTES + 1)
    if len(data) > _MAX_INPUT_BYTES:
        raise InvalidArgumentError("The value is longer than 16 KiB. Give only the credential.")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidArgumentError("The value is not UTF-8. Save it as UTF-8.") from None


def _pairs(_: click.Context, __: click.Parameter, items: tuple[str, ...]) -> dict[str, str]:
    pairs = [item.partition("=") for item in items]
    if not all(sign for _, sign, _ in pairs):
        raise click.BadParameter("write NAME=VALUE, such as client_id=my-client")
    return {name: value for name, _, value in pairs}


@secret.command("set", context_settings=_TAKES_A_VALUE)
@click.argument("name")
@click.option(
    "--host",
    "hosts",
    metavar="HOST",
    multiple=True,
    required=True,
    callback=vault_options.split_commas,
    help="An HTTPS host that it may be sent to.",
)
@click.option(
    "--method",
    "methods",
    metavar="METHOD",
    multiple=True,
    callback=vault_options.split_commas,
    help="Only with this method.",
)
@click.option("--path", "paths", metavar="PREFIX", multiple=True, help="Only at or below this.")
@click.option("--header", metavar="HEADER", help="Always set this: 'Authorization: Bearer {}'.")
@click.option("--in-query", metavar="NAME", multiple=True, help="It may be this parameter: key.")
@click.option("--in-path", metavar="START", multiple=True, help="It may be here: '/bot{}'.")
@click.option(
    "--allow-guest-credentials",
    is_flag=True,
    help="Let a sandbox send credentials of its own to these hosts.",
)
@click.option(
    "--kind",
    metavar="KIND",
    help="aws to sign with it; oauth-client, oauth-refresh, github-app or google to mint tokens.",
)
@click.option(
    "--option",
    "options",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_pairs,
    help="What the kind needs besides the value, such as token_url=URL.",
)
@vault_options.rate
@vault_options.budget
@vault_options.reset_uses
@click.option(
    "--shared/--no-shared",
    default=None,
    help="Let the scopes below use it. A stored secret stays as it is unless one is given.",
)
@options.scope
def set_(name: str, **fields: Any) -> None:
    """Store a secret, or replace one with all of its options. The value comes from stdin."""
    value = _read_value(name)
    output.print_line(Client.default().secrets.set(name, value, **fields).name)


@secret.command(context_settings=_TAKES_A_VALUE)
@click.argument("name")
@options.scope
def rotate(name: str, scope: str | None) -> None:
    """Replace only the value, from stdin. Running sandboxes use it at once."""
    value = _read_value(name)
    output.print_line(Client.default().secrets.rotate(name, value, scope=scope).name)


@secret.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@options.scope
def share(names: tuple[str, ...], scope: str | None) -> None:
    """Let the scopes below use secrets."""
    for_each(names, lambda name: Client.default().secrets.share(name, scope=scope))


@secret.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@options.scope
def unshare(names: tuple[str, ...], scope: str | None) -> None:
    """Keep secrets to their own scope. Running sandboxes below it lose them at once."""
    for_each(names, lambda name: Client.default().secrets.share(name, False, scope=scope))


def _uses_text(found: Secret) -> str:
    return "" if found.inherited else vault_options.uses_text(found.uses, found.budget)


@secret.command()
@options.scope
@output.json_option
def ls(scope: str | None, as_json: bool) -> None:
    """List secrets, with their use, and those that the scopes above share."""
    secrets = Client.default().secrets.list(scope=scope)
    if as_json:
        output.print_json(secrets)
        return
    rows = []
    for each in secrets:
        hosts, shared = ",".join(each.binding.hosts), "yes" * each.shared
        rows.append([each.name, each.scope or "/", hosts, each.rate, _uses_text(each), shared])
    output.print_table(["NAME", "SCOPE", "HOSTS", "RATE", "USES", "SHARED"], rows)


@secret.command()
@click.argument("name")
@options.scope
@output.json_option
def inspect(name: str, scope: str | None, as_json: bool) -> None:
    """Describe a secret. Nothing shows its value."""
    found = Client.default().secrets.get(name, scope=scope)
    if as_json:
        output.print_json(found)
        return
    rows = {
        "name": found.name,
        "scope": found.scope or "/",
        "hosts": " ".join(found.binding.hosts),
        "methods": " ".join(found.binding.methods) or "all",
        "paths": " ".join(found.binding.paths) or "all",
        "header": found.binding.header,
        "in query": " ".join(found.binding.in_query),
        "in path": " ".join(found.binding.in_path),
        "guest credentials": "allowed" if found.binding.allow_guest_credentials else "refused",
        "kind": found.binding.kind,
        "options": " ".join(map("=".join, sorted(found.binding.options.items()))),
        "mint error": found.mint_error,
        "rate": found.rate,
        "uses": _uses_text(found),
        "shared": "yes" if found.shared else "no",
        "version": found.version or "",
        "updated": output.time_text(found.update_time),
    }
    output.print_table([], rows.items())


@secret.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@options.scope
def revoke(names: tuple[str, ...], scope: str | None) -> None:
    """Erase secrets. Running sandboxes lose them at once."""
    for_each(names, lambda name: Client.default().secrets.delete(name, scope=scope))


secret.add_command(revoke, "rm")


@secret.command("rotate-root-key")
def rotate_root_key() -> None:
    """Replace the key that all values and data keys are encrypted under, and print its id."""
    output.print_line(Client.default().secrets.rotate_root_key().root_key_id)
    output.note("Run `caisson root-key save` again. Earlier backups need the earlier copy.")
