"""Holds each tenant's audit records to a bound. A sealed gap and counts replace those removed."""

import logging
import time

from caisson_proto.api.v1.audit_pb2 import AuditRecord
from caisson_vault.audit_bounds import Category, Cut, category_of, next_cut, summarise
from caisson_vault.audit_log import AuditLog
from caisson_vault.chain import Position
from caisson_vault.store import audit_gaps, audit_groups
from caisson_vault.store.audit import newest
from caisson_vault.store.audit_groups import Group
from caisson_vault.tally import ALTERATIONS

log = logging.getLogger(__name__)

# Every use of a secret waits while a batch holds the head.
_BATCH = 1000


class Trimmer:
    """Replicas need not take turns: a cut says what to keep, so making it twice does no harm."""

    def __init__(self, audit_log: AuditLog, bound: int) -> None:
        self._log = audit_log
        self._database = audit_log.database
        self._bound = bound
        self._seen: int | None = None
        # No less than each group held at `_seen`. It spares counting those that have room.
        self._sizes: dict[Group, int] = {}

    async def trim(self) -> None:
        async with self._database.connection() as connection:
            up_to = await newest(connection)
            after = up_to if self._seen is None else self._seen
            arrived = await audit_groups.arrivals(connection, after, up_to)
        for group, count in arrived.items():
            size = self._sizes.get(group, self._bound) + count
            self._sizes[group] = size if size <= self._bound else await self._fit(group, up_to)
        self._seen = up_to

    async def _fit(self, group: Group, up_to: int) -> int:
        """Later records are left out, or a flood that goes on would be charged to the others."""
        most = self._bound
        while True:
            async with self._database.connection() as connection:
                counts = await audit_groups.counts(connection, group, up_to)
            size = sum(counts.values())
            if size <= most or (cut := next_cut(counts, self._bound)) is None:
                return size
            most = 0
            await self._cut(group, cut, up_to)

    async def _cut(self, group: Group, cut: Cut, up_to: int) -> None:
        async with self._database.connection() as connection:
            doomed = await audit_groups.all_but_newest(connection, group, cut, up_to)
        for start in range(0, len(doomed), _BATCH):
            await self._remove(doomed[start : start + _BATCH])

    async def _remove(self, sequences: list[int]) -> None:
        chain = self._log.chain
        async with self._log.change() as change:
            records, runs, altered = [], [], []
            for before, row in await audit_gaps.with_predecessors(change.connection, sequences):
                record = None if chain.fault(before, row) else AuditRecord.FromString(row.body)
                if record is None or category_of(record) != row.category:
                    altered.append(row.sequence)
                else:
                    records.append(record)
                    runs.append((before, Position(row.sequence, row.link)))
            if altered:
                # Removing them would carry off the evidence.
                await audit_groups.move(change.connection, altered, Category.UNBOUNDED)
                ALTERATIONS.inc()
                log.error("the audit log was altered", extra={"sequence": altered[0]})
            removed = [record.sequence for record in records]
            beside = await audit_gaps.beside(change.connection, removed)
            await audit_gaps.replace(change.connection, removed, chain.gaps(runs, beside))
            for summary in summarise(records):
                summary.time.FromNanoseconds(time.time_ns())
                change.records.append(summary)
