"""Reads the event log in order, with nothing left out."""

from collections.abc import AsyncGenerator

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Database
from caisson_proto.api.v1.sandbox_pb2 import Event
from caisson_scheduler.db import events
from caisson_scheduler.db.replicas import ReplicaSession, scope_topic

_BATCH = 500


async def read_events(
    database: Database,
    session: ReplicaSession,
    scope: str,
    sandbox_id: str,
    after: int | None,
    follow: bool,
) -> AsyncGenerator[Event, None]:
    await database.query(events.publish)
    kept = await database.query(events.kept)
    cursor = kept.newest if after is None and follow else after or kept.pruned
    if cursor > kept.newest:
        raise CaissonError(
            Reason.INVALID_ARGUMENT,
            f"There is no event {cursor} yet. Pass the sequence of one that you have received.",
        )
    end = kept.newest
    while True:
        change = session.next_change(sandbox_id or scope_topic(scope))
        async with database.connection() as connection:
            if follow:
                end = (await events.kept(connection)).newest
            batch = []
            if cursor < end:
                batch = await events.between(connection, cursor, end, scope, sandbox_id, _BATCH)
                if (await events.kept(connection)).pruned > cursor:
                    raise CaissonError(
                        Reason.NOT_FOUND,
                        f"The events after {cursor} are no longer kept. List the sandboxes, "
                        "and watch from now or from 0, which is the oldest event kept.",
                    )
        for event in batch:
            yield event
        if len(batch) == _BATCH:
            cursor = batch[-1].sequence
        elif follow:
            cursor = end
            await session.wait(change)
        else:
            return
