"""`worker`."""

import time

import click

from caisson._sync.client import Client
from caisson.cli import options, output
from caisson.records import Worker


@click.group()
def worker() -> None:
    """Manage the hosts that run sandboxes."""


def _state(each: Worker) -> str:
    if not each.online:
        return "lost" if each.lost else "offline"
    if each.draining:
        return "draining" if each.sandboxes else "drained"
    return "unhealthy" if each.problem else "online"


def _share(part_mib: int, whole_mib: int) -> str:
    return f"{output.size_text(part_mib << 20)}/{output.size_text(whole_mib << 20)}"


def _row(each: Worker) -> list[object]:
    most = each.capacity.memory_mib
    return [
        each.id,
        _state(each),
        each.driver + " (emulated)" * each.emulated,
        f"{each.sandboxes}/{each.capacity.sandboxes}",
        _share(each.resident_memory_mib, most),
        _share(each.used_memory_mib, int(most * max(each.memory_overcommit, 1))),
        ", ".join(f"{pool.template} {pool.warm}/{pool.target}" for pool in each.pools),
    ]


@worker.command()
@output.json_option
def ls(as_json: bool) -> None:
    """List workers, with their drivers, load, warm pools and problems."""
    workers = Client.default().workers.list()
    if as_json:
        output.print_json(workers)
    else:
        headers = ["ID", "STATE", "DRIVER", "SANDBOXES", "MEMORY", "PROMISED", "WARM"]
        output.print_table(headers, map(_row, workers))
        for each in workers:
            if each.online and each.problem:
                output.note(f"Worker {each.id} cannot start VMs. {each.problem}")


@worker.command()
@click.option("--uses", type=click.IntRange(1, 10**6), default=1, help="How many may join with it.")
@click.option("--expires-in", type=options.DURATION, default="1h", show_default=True)
@click.option("--revoke-earlier", is_flag=True, help="End every earlier token.")
@output.json_option
def token(uses: int, expires_in: float, revoke_earlier: bool, as_json: bool) -> None:
    """Print a token with which a host joins the cluster."""
    made = Client.default().workers.create_token(
        uses=uses, expires_in=expires_in, revoke_earlier=revoke_earlier
    )
    if as_json:
        output.print_json(made)
    else:
        output.print_line(made.token)


@worker.command()
@click.argument("name")
@click.option("--detach", "-d", is_flag=True, help="Return at once. The drain goes on.")
@click.option("--timeout", type=options.DURATION, default="1h", help="How long to wait.")
def drain(name: str, detach: bool, timeout: float) -> None:
    """Move a worker's sandboxes elsewhere, and give it no new ones."""
    workers, deadline, shown = Client.default().workers, time.monotonic() + timeout, 0
    now: Worker | None = workers.drain(name)
    while now and now.sandboxes and not detach:
        if not now.draining:
            raise click.ClickException(f"The drain of {name} was called off.")
        if time.monotonic() >= deadline:
            raise click.ClickException(
                f"Worker {name} still has {now.sandboxes} sandboxes, and is still draining. A "
                "sandbox moves only once a healthy worker that can run it has room for it, and a "
                "build is left to finish."
            )
        if now.sandboxes != shown:
            output.note(f"Sandboxes left on {name}: {(shown := now.sandboxes)}")
        time.sleep(1)
        now = next((each for each in workers.list() if each.id == name), None)


@worker.command()
@click.argument("name")
def undrain(name: str) -> None:
    """Let a drained worker have sandboxes again."""
    Client.default().workers.undrain(name)


@worker.command()
@click.argument("name")
@click.option("--force", is_flag=True, help="Also if it has sandboxes, which are then lost.")
def rm(name: str, force: bool) -> None:
    """Take a worker out of the cluster, and free its name.

    With --force, stop the host first: if it is the only worker, nothing else stops its VMs.
    """
    Client.default().workers.remove(name, force=force)
