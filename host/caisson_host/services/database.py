"""What an operator does to a cluster's database, with no service running beside it."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import asyncpg
import click

from caisson_host.services.root_key import NO_COPY, needed_keys
from caisson_lib.database import open_database
from caisson_lib.database.failures import FAILURES, CannotConnectError
from caisson_lib.database.primary import DedicatedConnection, Primary, ping
from caisson_lib.settings import Settings
from caisson_scheduler import db as scheduler
from caisson_scheduler.db import objects
from caisson_vault import db as vault


@asynccontextmanager
async def _session(settings: Settings, schema: str) -> AsyncIterator[DedicatedConnection]:
    if not (url := settings.outside_database(schema)):
        raise click.ClickException("Set database_url, as the scheduler and the vault have it.")
    try:
        primary = await Primary.find(url, schema)
        async with primary.session(pinged=False) as connection:
            yield connection
    except CannotConnectError as error:
        raise click.ClickException(f"Check database_url. {error}") from None


async def migrate_schemas(settings: Settings) -> None:
    # A service would wait for its database without end. This says at once what is wrong.
    for owner in (scheduler, vault):
        async with _session(settings, owner.SCHEMA):
            pass
    for owner in (vault, scheduler):
        url = settings.outside_database(owner.SCHEMA)
        try:
            async with open_database(url, owner.SCHEMA, owner.MIGRATIONS):
                click.echo(f"The {owner.SCHEMA} schema is up to date.", err=True)
        except asyncpg.PostgresError as error:
            raise click.ClickException(
                f"The {owner.SCHEMA} schema is as it was: {error}."
            ) from None


async def run_holding_objects(settings: Settings, command: Sequence[str]) -> int:
    async with _session(settings, scheduler.SCHEMA) as connection:
        await objects.pause_gc(connection)
        try:
            process = await asyncio.create_subprocess_exec(*command)
        except OSError as error:
            raise click.ClickException(f"Cannot run {command[0]}: {error.strerror}.") from None
        status = await process.wait()
        try:
            await ping(connection)
        except FAILURES:
            raise click.ClickException(
                "The connection to the database broke, and the hold with it, so this backup may "
                "lack objects. Take it again."
            ) from None
    if None in (await needed_keys(settings) or {}).values():
        click.echo(f"Warning: the root key {NO_COPY}. Run `caisson root-key check FILE`.", err=True)
    return status if status >= 0 else 128 - status
