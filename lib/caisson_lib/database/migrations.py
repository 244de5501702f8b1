"""Numbered migrations: each `NNN_name.sql` is applied once, in order."""

from pathlib import Path

from asyncpg import Record
from asyncpg.pool import PoolConnectionProxy

_MIGRATION_SECONDS = 24 * 3600


async def migrate(connection: "PoolConnectionProxy[Record]", schema: str, migrations: Path) -> None:
    scripts = {int(path.name.split("_")[0]): path for path in migrations.glob("*.sql")}
    async with connection.transaction():
        await connection.execute("SELECT pg_advisory_xact_lock(hashtext($1))", f"migrate {schema}")
        # IF NOT EXISTS would need the right to create one even so.
        if not await connection.fetchval(
            "SELECT true FROM pg_namespace WHERE nspname = $1", schema
        ):
            await connection.execute(f"CREATE SCHEMA {schema}")
        await connection.execute(
            "CREATE TABLE IF NOT EXISTS migrations ("
            "version integer PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT now())"
        )
        applied = {row[0] for row in await connection.fetch("SELECT version FROM migrations")}
        if unknown := applied - scripts.keys():
            raise SystemExit(
                f"The {schema} schema is at version {max(unknown)}, which is newer than this "
                "release of Caisson. Upgrade Caisson."
            )
        for version in sorted(scripts.keys() - applied):
            await connection.execute(scripts[version].read_text(), timeout=_MIGRATION_SECONDS)
            await connection.execute("INSERT INTO migrations (version) VALUES ($1)", version)
