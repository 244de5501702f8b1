"""Sends audit records to the vault in groups, with one call in flight for the whole worker.

A request that carries a secret waits for its record to be durable. Other records go to the spool,
and follow their event by a moment. Those of traffic that went out are never dropped: when too many
wait, the sandbox's traffic waits too. The rest are counted past a rate, and the count is recorded.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from caisson_lib.base.errors import CaissonError, Reason
from caisson_netgw.io.token_bucket import TokenBucket
from caisson_netgw.policy.refusal import Refusal, vault_unavailable
from caisson_netgw.policy.secret import Secret
from caisson_netgw.vault_client.audit_sender import AuditSender
from caisson_netgw.vault_client.spool import Spool
from caisson_proto.api.v1 import audit_pb2
from caisson_proto.api.v1.audit_pb2 import AuditRecord
from caisson_proto.vault.v1 import gateway_pb2

log = logging.getLogger(__name__)

MAX_WAITING = 1024
_BATCH = 512
_GATHER_SECONDS = 0.02
_RETRY_SECONDS = 0.5
_BACKLOG_TIMEOUT_SECONDS = 15
_SUMMARY_SECONDS = 1

_Verdict = asyncio.Future[gateway_pb2.Refusal | None]


class _Waiting(NamedTuple):
    spool_id: str
    record: AuditRecord
    # None if an earlier run of the gateway left it.
    audit: "SandboxAudit | None" = None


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

    def add(self, audit: "SandboxAudit", record: AuditRecord) -> None:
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
        records: list[_Waiting] = []
        while (
            self._records and self._records[0].spool_id == spool_id and len(records) < most_records
        ):
            records.append(self._records.popleft())
        uses = [self._uses.popleft() for _ in range(min(len(self._uses), most_uses))]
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
                verdict.set_exception(vault_unavailable())
        self._uses.clear()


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


class SandboxAudit:
    """One sandbox's records."""

    def __init__(self, audit_queue: AuditQueue, sandbox_id: str) -> None:
        self.scope = ""
        self._queue = audit_queue
        self._sandbox_id = sandbox_id
        self._notes = TokenBucket(per_second=50, burst=1000)
        self._left_out = 0
        self._waiting = 0
        self._room = asyncio.Event()

    async def allow(self, record: AuditRecord) -> None:
        """Records traffic that is about to go out."""
        if self._waiting >= MAX_WAITING:
            try:
                async with asyncio.timeout(_BACKLOG_TIMEOUT_SECONDS):
                    while self._waiting >= MAX_WAITING:
                        self._room.clear()
                        await self._room.wait()
            except TimeoutError:
                raise vault_unavailable() from None
        record.outcome = audit_pb2.AUDIT_OUTCOME_ALLOWED
        self._add(record)

    async def use(self, record: AuditRecord, secrets: Sequence[Secret]) -> bool:
        """Returns once the secrets may go out, or False if the vault has newer ones."""
        record.sandbox_id = self._sandbox_id
        record.secrets[:] = [secret.name for secret in secrets]
        use = gateway_pb2.SecretUse(record=record, revisions=[s.revision for s in secrets])
        refusal = await self._queue.add_use(use)
        if refusal is None:
            return True
        if refusal.kind == gateway_pb2.REFUSAL_KIND_STALE:
            return False
        if refusal.kind == gateway_pb2.REFUSAL_KIND_LIMITED:
            outcome, status = audit_pb2.AUDIT_OUTCOME_LIMITED, 429
        else:
            outcome, status = audit_pb2.AUDIT_OUTCOME_DENIED, 403
        wait = refusal.retry_after_seconds
        raise Refusal(outcome, status, refusal.message, retry_after=wait, recorded=True)

    def refuse(self, record: AuditRecord, refusal: Refusal) -> None:
        if not refusal.recorded:
            refusal.recorded = True
            noted = AuditRecord()
            noted.CopyFrom(record)
            noted.outcome, noted.reason = refusal.outcome, refusal.message[:512]
            if refusal.outcome != audit_pb2.AUDIT_OUTCOME_FAILED:
                noted.rule = refusal.rule[:512]
            self.note(noted)

    def note(self, record: AuditRecord) -> None:
        """Records an event that sent nothing out."""
        if self._waiting < MAX_WAITING and self._notes.take():
            self._add(record)
            return
        if not self._left_out:
            asyncio.get_running_loop().call_later(_SUMMARY_SECONDS, self._summarise)
        self._left_out += 1

    def delivered(self) -> None:
        self._waiting -= 1
        self._room.set()

    def _summarise(self) -> None:
        if self._waiting > MAX_WAITING:
            asyncio.get_running_loop().call_later(_SUMMARY_SECONDS, self._summarise)
            return
        count, self._left_out = self._left_out, 0
        self._add(
            AuditRecord(
                kind=audit_pb2.AUDIT_KIND_DROPPED,
                outcome=audit_pb2.AUDIT_OUTCOME_LIMITED,
                rule="audit-cap",
                reason="Refusals and DNS queries came faster than they are recorded.",
                count=count,
            )
        )

    def _add(self, record: AuditRecord) -> None:
        record.sandbox_id, record.scope = self._sandbox_id, self.scope
        record.time.seconds, record.time.nanos = divmod(time.time_ns(), 10**9)
        self._waiting += 1
        self._queue.add(self, record)
