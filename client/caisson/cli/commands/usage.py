"""`usage`."""

from collections.abc import Callable
from datetime import datetime

import click

from caisson._sync.client import Client
from caisson.cli import options, output, vault_options
from caisson.records.usage import ScopeUsage

_HEADERS = ["SCOPE", "SANDBOXES", "CPUS", "MEMORY", "STORAGE", "STORED"]
_HEADERS += ["CREATED", "CPU HOURS", "MEMORY GIB-HOURS", "STORAGE GIB-HOURS"]


def holdings_text(found: ScopeUsage) -> list[str]:
    """Sandboxes, CPUs, memory and storage, each with the quota that binds it, if one does."""

    def size(mebibytes: int) -> str:
        return output.size_text(mebibytes << 20)

    def of(held: int, most: int | None, text: Callable[[int], str]) -> str:
        return text(held) if most is None else f"{text(held)}/{text(most)}"

    held, quota = found.held, found.effective_quota
    return [
        of(held.sandboxes, quota.sandboxes, str),
        of(held.cpus, quota.cpus, str),
        of(held.memory_mib, quota.memory_mib, size),
        of(held.storage_mib, quota.storage_mib, size),
    ]


def _row(found: ScopeUsage) -> list[object]:
    used = found.consumed
    seconds = (used.cpu_seconds, used.memory_mib_seconds / 1024, used.storage_mib_seconds / 1024)
    hours = (f"{each / 3600:.2f}" for each in seconds)
    stored = "-" if found.stored_bytes is None else output.size_text(found.stored_bytes)
    return [found.scope or "/", *holdings_text(found), stored, used.sandboxes_created, *hours]


@click.command()
@options.scope
@vault_options.since
@vault_options.until
@output.json_option
def usage(scope: str | None, since: datetime | None, until: datetime | None, as_json: bool) -> None:
    """Show what scopes hold now against their quotas, and what they have used.

    Each line includes the scopes below it. Its quota is the least of its own and those above it.
    STORAGE is what is reserved, and STORED what a tenant takes in the store.
    Times are rounded down to whole hours.
    """
    found = Client.default().quotas.list(scope=scope, since=since, until=until)
    if as_json:
        output.print_json(found)
    else:
        output.print_table(_HEADERS, map(_row, found))
