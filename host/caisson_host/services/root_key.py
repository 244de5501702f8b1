"""The vault's root key, without which no backup opens: its file, and the operator's copies."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime
from pathlib import Path

import asyncpg
import click

from caisson_host.installation.client_file import ClientFile
from caisson_host.model.findings import Finding
from caisson_lib.base.errors import CaissonError
from caisson_lib.database import database_url
from caisson_lib.database.failures import FAILURES, CannotConnectError
from caisson_lib.database.primary import DedicatedConnection, Primary
from caisson_lib.settings import Settings
from caisson_vault.crypto.root_key_file import read_root_keys, root_key_path, write_root_keys
from caisson_vault.db import SCHEMA, root_key_copies
from caisson_vmm.store.buckets.base import LAYOUT
from caisson_vmm.store.manifests import IMAGE_PREFIX, OBJECTS
from caisson_vmm.store.open import local_folder

_NAME = "root key"
_RESTORE = "Nothing that is stored opens without it. Put back the copy that your backup has."
NO_COPY = "has no copy on record, and no backup opens without it"
SAVE_A_COPY = "Run `caisson root-key save FILE`, and keep FILE away from this host."


@asynccontextmanager
async def _vault_schema(settings: Settings) -> AsyncIterator[DedicatedConnection]:
    try:
        primary = await Primary.find(database_url(settings, "vault"), SCHEMA)
        async with primary.session(pinged=False) as connection:
            yield connection
    except asyncpg.UndefinedTableError:
        raise click.ClickException("No vault of this release has used the database yet.") from None
    except (CannotConnectError, *FAILURES) as error:
        external = settings.outside_database("vault")
        fix = f"Check database_url. {error}" if external else "Run `caisson up` first, as root."
        raise click.ClickException(f"The database does not answer. {fix}") from None


async def needed_keys(settings: Settings) -> dict[str, datetime | None] | None:
    """When a copy of each was checked. None if the database cannot say."""
    try:
        async with _vault_schema(settings) as connection:
            return await root_key_copies.needed(connection)
    except click.ClickException:
        return None


def _ids_in(path: Path) -> set[str]:
    try:
        return {key.id for key in read_root_keys(path)}
    except CaissonError as error:
        raise click.ClickException(error.message) from None


async def check_copy(settings: Settings, copy: Path) -> list[str]:
    """Records that the file opens the database, and gives the ids of the keys that it takes."""
    held, live = _ids_in(copy), root_key_path(settings)
    if os.path.exists(live) and copy.samefile(live):
        raise click.ClickException(f"{copy} is the vault's own file. Name a copy of it.")
    async with _vault_schema(settings) as connection:
        if not (needed := sorted(await root_key_copies.needed(connection))):
            raise click.ClickException("No vault has used the database yet.")
        if lacking := [key_id for key_id in needed if key_id not in held]:
            raise click.ClickException(
                f"{copy} does not open this database, which needs root key {lacking[0]}. It is "
                "from before a rotation, or another installation's. Save a new copy."
            )
        await root_key_copies.note(connection, needed)
    return needed


def write_copy(settings: Settings, copy: Path) -> None:
    live = root_key_path(settings)
    if not copy.exists():
        try:
            write_root_keys(copy, read_root_keys(live))
        except CaissonError as error:
            raise click.ClickException(error.message) from None
    elif _ids_in(copy) != _ids_in(live):
        raise click.ClickException(
            f"{copy} holds another root key, which earlier backups may need. Choose a new name."
        )


def _has_data(settings: Settings) -> bool:
    """Whether a vault has run here before, as far as files tell."""
    client = ClientFile.read(settings.home)
    if client and client.api_key and settings.home.state("postgres").exists():
        return True
    stored = local_folder(settings.home).glob(f"{LAYOUT}/{OBJECTS}/*")
    return any(not path.name.startswith(IMAGE_PREFIX) for path in stored)


def require_root_key(settings: Settings) -> None:
    """A vault that finds the database gone as well would take this for a first start."""
    if not os.path.exists(path := root_key_path(settings)) and _has_data(settings):
        raise click.ClickException(
            f"{settings.home.path} has data, but its root key is missing from {path}. {_RESTORE} "
            "To start afresh instead, move the data directory away."
        )


def root_key_finding(settings: Settings) -> Finding:
    path, needed = root_key_path(settings), asyncio.run(needed_keys(settings))
    if not os.path.exists(path):
        if needed or settings.cluster.enabled or _has_data(settings):
            return Finding(_NAME, "failed", f"is missing from {path}", _RESTORE)
        return Finding(_NAME, "ok", f"will be made in {path}")
    try:
        held = _ids_in(path)
    except click.ClickException as error:
        return Finding(_NAME, "failed", "cannot be used", error.message)
    if not needed:
        return Finding(_NAME, "ok", f"in {path}, which every backup needs")
    if lacking := sorted(needed.keys() - held):
        return Finding(_NAME, "failed", f"{lacking[0]} is not in {path}", _RESTORE)
    times = [time for time in needed.values() if time]
    if len(times) < len(needed):
        return Finding(_NAME, "warning", NO_COPY, SAVE_A_COPY)
    return Finding(_NAME, "ok", f"in {path}; a copy was checked on {min(times):%Y-%m-%d}")
