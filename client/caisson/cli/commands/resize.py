"""`resize`."""

import click

from caisson._model.units import Duration, Size
from caisson._sync.sandbox import Sandbox
from caisson.cli import options, output


@click.command()
@click.argument("sandbox_id", metavar="ID")
@options.shape
@options.cold
@options.wait
def resize(
    sandbox_id: str,
    cpus: int | None,
    memory: Size | None,
    disk: Size | None,
    cold: bool,
    wait: Duration | None,
) -> None:
    """Change a sandbox's CPUs, memory or disk, and leave it running. Its id and files stay.

    A disk grows while the sandbox runs. Any other change needs --cold.
    """
    if (cpus, memory, disk) == (None, None, None):
        raise click.UsageError("Give at least one of --cpus, --memory and --disk.")
    Sandbox.connect(sandbox_id).resize(
        cpus=cpus, memory=memory, disk=disk, cold=cold, wait=wait, on_progress=output.note
    )
