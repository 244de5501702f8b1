"""Holds each tenant's audit records to a bound. A sealed gap and counts replace those removed."""

import asyncio
import logging
import time
from collections.abc import Mapping
from random import SystemRandom

from caisson_lib.database import Connection
from caisson_lib.model.scopes import tenant_of
from caisson_proto.api.v1.audit_pb2 import AuditRecord
from caisson_vault.audit.metrics import ALTERATIONS
from caisson_vault.audit.transaction import AuditedDatabase
from caisson_vault.db import audit_gaps, audit_groups
from caisson_vault.db.audit import newest
from caisson_vault.db.audit_groups import Group
from caisson_vault.model.audit_bounds import (
    Category,
    Owner,
    category_of,
    summarise,
    surplus,
    target_of,
)
from caisson_vault.model.hash_chain import Position

log = logging.getLogger(__name__)

# Changes and readers wait while a batch holds the head.
_BATCH = 1000
# If one row in a hundred is forged, a sample misses them all once in 20,000 times.
_SAMPLE = 1000

# A record, with the chain's positions before and after it.
_Genuine = tuple[AuditRecord, tuple[Position, Position]]


class AuditCompactor:
    """Replicas need not take turns: each works from one listing, and skips what has gone."""

    def __init__(self, db: AuditedDatabase, bound: int) -> None:
        self._db = db
        self._bound = bound
        self._seen = 0
        # About what each group holds. It saves listing those that have room.
        self._sizes: dict[Group, int] = {}

    async def begin(self) -> None:
        """Call it before the vault serves: only records from then on draw a pass to their group."""
        async with self._db.connection() as connection:
            self._seen = await newest(connection)

    async def compact(self) -> None:
        async with self._db.connection() as connection:
            up_to = await newest(connection)
            arrived = await audit_groups.arrivals(connection, self._seen, up_to)
        self._seen = up_to
        for group, count in arrived.items():
            self._sizes[group] = self._sizes.get(group, self._bound) + count
        for group in [group for group, size in self._sizes.items() if size > self._bound]:
            self._sizes[group] = await self._fit(group, up_to)

    async def _fit(self, group: Group, up_to: int) -> int:
        async with self._db.connection() as connection:
            owners = await audit_groups.owners(connection, group, up_to)
            if len(owners) <= self._bound:
                return len(owners)
            # The chain does not cover the columns. Rows that were relabelled to fill the group
            # must not make the vault remove the others.
            sample = SystemRandom().sample(list(owners), min(len(owners), _SAMPLE))
            if len(await self._genuine(connection, group, owners, sample)) < len(sample):
                return len(owners)
        unwanted = await asyncio.to_thread(surplus, owners, self._bound)
        for start in range(0, len(unwanted), _BATCH):
            await self._remove(group, owners, unwanted[start : start + _BATCH])
        # Also if some could not shrink: they are tried again after another tenth has come.
        return target_of(self._bound)

    async def _genuine(
        self, connection: Connection, group: Group, owners: Mapping[int, Owner], wanted: list[int]
    ) -> list[_Genuine]:
        """Those that are still there, and are what the listing says. The altered stay for good."""
        genuine, altered = [], []
        for before, row in await audit_gaps.with_predecessors(connection, wanted):
            record = (
                None
                if self._db.log.chain.problem(before, row)
                else AuditRecord.FromString(row.body)
            )
            if (
                record is not None
                and (tenant_of(record.scope), category_of(record)) == group
                and (record.scope, record.sandbox_id) == owners.get(row.sequence)
            ):
                genuine.append((record, (before, Position(row.sequence, row.link))))
            else:
                altered.append(row.sequence)
        if altered:
            # Removing them would carry off the evidence.
            await audit_groups.move(connection, altered, Category.UNBOUNDED)
            ALTERATIONS.inc()
            log.error("the audit log was altered", extra={"sequence": altered[0]})
        return genuine

    async def _remove(self, group: Group, owners: Mapping[int, Owner], unwanted: list[int]) -> None:
        async with self._db.transaction(exclusive=False) as tx:
            genuine = await self._genuine(tx.connection, group, owners, unwanted)
            summaries = summarise([record for record, _ in genuine])
            if group.category == Category.SUMMARIES and len(summaries) > len(genuine) // 2:
                return
            removed = [record.sequence for record, _ in genuine]
            beside = await audit_gaps.beside(tx.connection, removed)
            gaps = self._db.log.chain.gaps([run for _, run in genuine], beside)
            await audit_gaps.replace(tx.connection, removed, gaps)
            for summary in summaries:
                summary.time.FromNanoseconds(time.time_ns())
                tx.records.append(summary)
