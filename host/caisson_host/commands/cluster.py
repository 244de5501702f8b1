"""`caisson cluster`: what is done on a cluster's own hosts, and needs no API key."""

import sys
from pathlib import Path

import click

from caisson_host.commands.installation import config_option, on_server


@click.group()
def cluster() -> None:
    """Set up a cluster of hosts. See docs/operating/cluster.md."""


@cluster.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--days", type=click.IntRange(1, 3650), default=365, show_default=True)
@click.option("--add-root-key", is_flag=True, help="Begin a rotation of the vault's root key.")
def init(folder: Path, days: int, add_root_key: bool) -> None:
    """Write the control services' keys and certificates. Run again, it renews the certificates."""
    with on_server(root=False):
        from caisson_host.services.cluster_keys import write_cluster_keys

        made = write_cluster_keys(folder, days, add_root_key)
    click.echo(
        f"{'Made' if made else 'Renewed'} {folder}, good for {days} days. Give api, scheduler and "
        "vault each its own folder, as cluster.tls_dir. Keep a copy of the vault's: without it, "
        "nothing that is stored can be read.",
        err=True,
    )


@cluster.command("admin-key")
@config_option
def admin_key(config: Path | None) -> None:
    """Print a new admin key of the root scope. Run it beside a vault, as the same user."""
    with on_server(config, root=False):
        from caisson_host.lifecycle.cluster import issue_admin_key

        click.echo(issue_admin_key())


@cluster.command()
@click.option("--timeout", type=click.IntRange(1), default=3600, help="Seconds to wait at most.")
@config_option
def leave(timeout: int, config: Path | None) -> None:
    """Empty this worker before it is stopped. It takes sandboxes again once its vmm restarts."""
    with on_server(config):
        from caisson_host.lifecycle.cluster import leave_cluster

        leave_cluster(timeout)


@cluster.command()
@config_option
def migrate(config: Path | None) -> None:
    """Check the settings, and bring the database's schemas up to this release."""
    with on_server(config, root=False):
        import asyncio

        from caisson_host.services.database import migrate_schemas
        from caisson_lib.settings import load_settings

        asyncio.run(migrate_schemas(load_settings()))


@cluster.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True)
@config_option
def hold(command: tuple[str, ...], config: Path | None) -> None:
    """Run a backup's COMMAND, while no stored object is deleted. See docs/operating/backup.md."""
    with on_server(config, root=False):
        import asyncio

        from caisson_host.services.database import run_holding_objects
        from caisson_lib.settings import load_settings

        sys.exit(asyncio.run(run_holding_objects(load_settings(), command)))
