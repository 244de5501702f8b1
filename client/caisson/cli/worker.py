"""`worker`."""

import click

from caisson._sync.client import Client
from caisson.cli import output
from caisson.records import Worker


@click.group()
def worker() -> None:
    """See the machines that run sandboxes."""


def _row(each: Worker) -> list[object]:
    memory = (each.used_memory_mib, each.capacity.memory_mib)
    return [
        each.id,
        "online" if each.online else "offline",
        each.driver + " (emulated)" * each.emulated,
        f"{each.sandboxes}/{each.capacity.sandboxes}",
        "/".join(output.size_text(mebibytes << 20) for mebibytes in memory),
        ", ".join(f"{pool.template} {pool.warm}/{pool.target}" for pool in each.pools),
    ]


@worker.command()
@output.json_option
def ls(as_json: bool) -> None:
    """List workers, with their drivers, load and warm pools."""
    workers = Client.default().workers.list()
    if as_json:
        output.print_json(workers)
    else:
        headers = ["ID", "STATE", "DRIVER", "SANDBOXES", "MEMORY", "WARM"]
        output.print_table(headers, map(_row, workers))
