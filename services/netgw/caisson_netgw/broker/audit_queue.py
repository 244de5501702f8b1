"""Sends audit records to the vault in groups, with one call in flight for the whole worker.

A use of secrets waits for its record to be durable. Other records go to the spool, and follow their
event by a moment. Those of traffic that went out are never dropped: when too many wait, the
sandbox's traffic waits too. The rest are then counted, and the count is recorded.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from itertools import accumulate, islice, takewhile
from typing import NamedTuple

from caisson_lib.base.errors import CaissonError, Reason
from caisson_netgw.broker.audit_sender import AuditSender
from caisson_netgw.broker.spool import Spool
from caisson_netgw.policy.audit_cap import SUMMARY_SECONDS, summary_of
from caisson_proto.api.v1 import audit_pb2
from caisson_proto.api.v1.audit_pb2 import AuditRecord
from caisson_proto.vault.v1 import gateway_pb2

log = logging.getLogger(__name__)

MAX_WAITING = 1024
_BATCH = 512
_GATHER_SECONDS = 0.02
_RETRY_SECONDS = 0.5
_BACKLOG_TIMEOUT_SECONDS = 15
# Of a batch's records, and of its uses. Together they fit in one gRPC message.
_BATCH_BYTES = 1 << 20
_MAX_RECORD_BYTES = 64 << 10
_MAX_SECRETS = 128

_Verdict = asyncio.Future[gateway_pb2.Refusal | None]


class _Waiting(NamedTuple):
    spool_id: str
    record: AuditRecord
    # None if an earlier run of the gateway left it.
    audit: "SandboxRecords | None" = None


class AuditQueue:
    def __init__(self, sender: AuditSender, spool: Spool, worker_id: str) -> None:
        self._sender = sender
        self._worker_id = worker_id
        self._spool = spool
        self._records = deque(_Waiting(*left) for left in spool.recover())
        # How many records go one at a time, to find the one for which the vault rejected a batch.
        self._send_singly = 0
        self._uses: deque[tuple[gateway_pb2.SecretUse, _Verdict]] = deque()
        self._due = asyncio.Event()
        self._emptied = asyncio.Event()
        self._due.set()

    @property
    def backlog(self) -> int:
        return len(self._records) + len(self._uses)

    def add(self, audit: "SandboxRecords", record: AuditRecord) -> None:
        if not self._records:
            asyncio.get_running_loop().call_later(_GATHER_SECONDS, self._due.set)
        self._spool.append(record)
        self._records.append(_Waiting(self._spool.id, record, audit))
        self._emptied.clear()

    def add_use(self, use: gateway_pb2.SecretUse) -> _Verdict:
        verdict: _Verdict = asyncio.get_running_loop().create_future()
        self._uses.append((use, verdict))
        self._due.set()
        return verdict

    async def run(self) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            if self._records or self._uses:
                await self._send_batch()
            if self._uses or len(self._records) >= _BATCH:
                self._due.set()
            elif not self._records:
                self._emptied.set()

    async def flush(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._emptied.wait()
        if self._records:
            log.warning(
                "audit records wait for the next start", extra={"count": len(self._records)}
            )

    async def _send_batch(self) -> None:
        most_records, most_uses = (1, 0) if self._send_singly else (_BATCH, _BATCH)
        spool_id = self._records[0].spool_id if self._records else ""
        alike = takewhile(lambda each: each.spool_id == spool_id, self._records)
        count = _fitting((each.record for each in alike), most_records)
        records = [self._records.popleft() for _ in range(count)]
        count = _fitting((use.record for use, _ in self._uses), most_uses)
        uses = [self._uses.popleft() for _ in range(count)]
        uses = [(use, verdict) for use, verdict in uses if not verdict.cancelled()]
        if self._records:
            self._due.set()
        request = gateway_pb2.RecordEgressRequest(
            worker_id=self._worker_id,
            spool_id=spool_id,
            records=[each.record for each in records],
            uses=[use for use, _ in uses],
        )
        try:
            response = await self._sender.deliver(request)
        except CaissonError as error:
            log.warning("cannot record egress", extra={"error": error.message})
            self._refuse_waiting(uses)
            self._records.extendleft(reversed(records))
            if error.reason == Reason.INVALID_ARGUMENT:
                # It would be rejected again, and hold up everything behind it.
                if self._send_singly:
                    _reduce_to_count(records[0].record)
                self._send_singly = self._send_singly or len(records)
            await asyncio.sleep(_RETRY_SECONDS)
            self._due.set()
            return
        refusals = {refusal.index: refusal for refusal in response.refusals}
        for index, (_, verdict) in enumerate(uses):
            if not verdict.done():
                verdict.set_result(refusals.get(index))
        if records:
            self._spool.release(spool_id, records[-1].record.sequence)
            self._send_singly = max(self._send_singly - 1, 0)
        for each in records:
            if each.audit:
                each.audit.delivered()

    def _refuse_waiting(self, sent: list[tuple[gateway_pb2.SecretUse, _Verdict]]) -> None:
        for _, verdict in (*sent, *self._uses):
            if not verdict.done():
                verdict.set_exception(_vault_away())
        self._uses.clear()


def _fitting(records: Iterable[AuditRecord], most: int) -> int:
    sizes = accumulate(record.ByteSize() for record in islice(records, most))
    return sum(total <= _BATCH_BYTES for total in sizes)


def _vault_away() -> CaissonError:
    return CaissonError(Reason.UNAVAILABLE, "The gateway cannot reach the vault.")


def _reduce_to_count(record: AuditRecord) -> None:
    record.CopyFrom(
        AuditRecord(
            sequence=record.sequence,
            time=record.time,
            scope=record.scope.replace("\0", ""),
            sandbox_id=record.sandbox_id.replace("\0", ""),
            kind=audit_pb2.AUDIT_KIND_DROPPED,
            outcome=record.outcome,
            reason="The vault rejected the record of this event.",
            count=record.count or 1,
        )
    )


class SandboxRecords:
    """One sandbox's. They come from its proxy, so none may make the vault reject others' batch."""

    def __init__(self, audit_queue: AuditQueue, sandbox_id: str) -> None:
        self.sandbox_id = sandbox_id
        self.scope = ""
        self._queue = audit_queue
        self._left_out = 0
        self._waiting = 0
        self._room = asyncio.Event()

    @property
    def has_room(self) -> bool:
        return self._waiting < MAX_WAITING

    async def wait_for_room(self) -> None:
        try:
            async with asyncio.timeout(_BACKLOG_TIMEOUT_SECONDS):
                while not self.has_room:
                    self._room.clear()
                    await self._room.wait()
        except TimeoutError:
            raise _vault_away() from None

    def add(self, record: AuditRecord) -> None:
        """Only counts it, if there is no room."""
        self._check(record)
        if self.has_room:
            self._add(record)
            return
        if not self._left_out:
            asyncio.get_running_loop().call_later(SUMMARY_SECONDS, self._summarise)
        self._left_out += record.count or 1

    def use(self, use: gateway_pb2.SecretUse) -> _Verdict:
        self._check(use.record)
        if not 0 < len(use.record.secrets) == len(use.revisions) <= _MAX_SECRETS:
            raise CaissonError(Reason.INVALID_ARGUMENT, "A use needs a revision for each secret.")
        use.DiscardUnknownFields()
        use.record.ClearField("time")
        return self._queue.add_use(use)

    def delivered(self) -> None:
        self._waiting -= 1
        self._room.set()

    def _check(self, record: AuditRecord) -> None:
        of_change = record.key_id or record.action or record.subject
        of_traffic = not of_change and record.kind != audit_pb2.AUDIT_KIND_ADMIN
        if not of_traffic or record.count >> 32 or record.ByteSize() > _MAX_RECORD_BYTES:
            raise CaissonError(Reason.INVALID_ARGUMENT, "It is not a record of traffic.")
        record.DiscardUnknownFields()
        record.ClearField("since")
        record.ClearField("until")
        record.sandbox_id, record.scope = self.sandbox_id, self.scope

    def _summarise(self) -> None:
        if self._waiting > MAX_WAITING:
            asyncio.get_running_loop().call_later(SUMMARY_SECONDS, self._summarise)
            return
        summary, self._left_out = summary_of(self._left_out), 0
        summary.sandbox_id, summary.scope = self.sandbox_id, self.scope
        self._add(summary)

    def _add(self, record: AuditRecord) -> None:
        record.time.seconds, record.time.nanos = divmod(time.time_ns(), 10**9)
        self._waiting += 1
        self._queue.add(self, record)
