"""Counts of use. They are written with the audit records, in `audit.append`."""

from collections.abc import Collection

from caisson_lib.database import Connection
from caisson_vault.model.limits import Meter
from caisson_vault.model.usage_limiter import MeterKey


async def read(connection: Connection, keys: Collection[MeterKey]) -> dict[MeterKey, Meter]:
    rows = await connection.fetch(
        """
        SELECT owner, sandbox_id, uses, slice_times, slice_counts
        FROM meters JOIN unnest($1::bigint[], $2::text[]) AS wanted (owner, sandbox_id)
        USING (owner, sandbox_id)
        """,
        *zip(*keys, strict=True),
    )
    return {(owner, sandbox_id): Meter(*counts) for owner, sandbox_id, *counts in rows}
