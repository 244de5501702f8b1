"""`caisson store`: what is done to the store on the machine that has it."""

from pathlib import Path

import click

from caisson_host.commands.installation import config_option, on_server


@click.group()
def store() -> None:
    """Work on the snapshot store. See docs/operating/bucket.md."""


@store.command()
@config_option
def copy(config: Path | None) -> None:
    """Copy this machine's own store into the bucket at store.url. It can be run again."""
    with on_server(config):
        from caisson_host.installation import processes
        from caisson_lib.base.errors import CaissonError
        from caisson_lib.settings import load_settings
        from caisson_vmm.store.buckets.base import LAYOUT
        from caisson_vmm.store.local import LocalObjects
        from caisson_vmm.store.open import local_folder, open_shared
        from caisson_vmm.store.transfer import copy_all

        settings = load_settings()
        url, folder = settings.store.url, local_folder(settings.home)
        if not url:
            raise click.ClickException("Set store.url to the bucket to copy into.")
        if not (folder / LAYOUT).is_dir():
            raise click.ClickException(f"There is no store in {folder}. Check CAISSON_HOME.")
        if processes.find(settings.home, "vmm"):
            raise click.ClickException(
                "Caisson is running, so its store may change. Run `caisson down` first."
            )
        copied = present = damaged = 0
        try:
            for each in copy_all(LocalObjects(folder), open_shared(settings)):
                if each.damage:
                    damaged += 1
                    click.echo(f"Left out {each.object_id}: {each.damage}", err=True)
                elif each.copied:
                    copied += 1
                    click.echo(f"Copied {each.object_id}", err=True)
                else:
                    present += 1
        except CaissonError as error:
            raise click.ClickException(f"{error.message} A new run goes on from here.") from None
    click.echo(f"Objects copied to {url}: {copied}. Already there: {present}.")
    if damaged:
        raise click.ClickException(
            f"Objects left out as damaged: {damaged}. Restore {folder} from a backup and run this "
            "again, or do without them."
        )
