"""`caisson store`: what is done to the store on the host that has it."""

from pathlib import Path

import click

from caisson_host.commands.installation import config_option, on_server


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
