"""What the systemd units run besides the services."""

import click

from caisson_vmm.host import delegation


@click.command(hidden=True)
@click.argument("unit")
def reset_unit(unit: str) -> None:
    """End what is left of UNIT, but for its VMs. This is its ExecStopPost."""
    if not delegation.reset_unit(unit):
        raise click.ClickException(f"This runs only inside {unit}, as its ExecStopPost.")
