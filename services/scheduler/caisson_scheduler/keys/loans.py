"""Lends tenants' keys to a worker for work that has no sandbox."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress

from caisson_lib.base.errors import CaissonError
from caisson_lib.database import Database
from caisson_scheduler.db import key_loans
from caisson_scheduler.model.ids import new_id
from caisson_scheduler.model.template_names import BUILT

# How long a loan outlasts a scheduler that dies.
_SECONDS = 120


@asynccontextmanager
async def lending(
    database: Database, address: str, tenants: Sequence[str] = (), object_id: str | None = None
) -> AsyncIterator[None]:
    """Until the block ends: these tenants' keys, and all that reading the object takes."""
    loan_id = new_id()

    async def lend() -> None:
        await database.query(key_loans.lend, loan_id, address, tenants, _SECONDS, object_id)

    async def renew() -> None:
        while True:
            await asyncio.sleep(_SECONDS / 6)
            with suppress(CaissonError):
                await lend()

    await lend()
    renewing = asyncio.create_task(renew())
    try:
        yield
    finally:
        renewing.cancel()
        with suppress(CaissonError):
            await database.query(key_loans.end, loan_id)


def lending_for_template(
    database: Database, address: str, template: str
) -> AbstractAsyncContextManager[None]:
    """`template` is as workers name it. A built-in one needs no tenant's key."""
    if not template.startswith(BUILT):
        return nullcontext()
    return lending(database, address, object_id=template.removeprefix(BUILT))
