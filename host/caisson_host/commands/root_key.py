"""`caisson root-key`: the copies of the root key that backups need."""

from pathlib import Path

import click

from caisson_host.commands.installation import config_option, on_server

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.group("root-key")
def root_key() -> None:
    """Keep a copy of the key without which no backup opens. See docs/operating/encryption.md."""


@root_key.command()
@click.argument("file", type=_FILE)
@config_option
def save(file: Path, config: Path | None) -> None:
    """Copy the root key to FILE, and check the copy. Run it beside a vault, as the same user."""
    with on_server(config, root=False):
        from caisson_host.services.root_key import write_copy
        from caisson_lib.settings import load_settings

        write_copy(load_settings(), file)
        _check(file)
    click.echo("Keep it away from this host, and apart from the database's backups.", err=True)


@root_key.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@config_option
def check(file: Path, config: Path | None) -> None:
    """Fail unless FILE, a copy of the root key, opens the database as it now is."""
    with on_server(config, root=False):
        _check(file)


def _check(file: Path) -> None:
    import asyncio

    from caisson_host.services.root_key import check_copy
    from caisson_lib.settings import load_settings

    key_ids = asyncio.run(check_copy(load_settings(), file))
    click.echo(f"{file} opens the database, with root key {', '.join(key_ids)}.", err=True)
