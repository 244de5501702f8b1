"""One sandbox's audit records, on their way to the broker.

A request that carries a secret waits until the vault has its record, and other traffic until the
spool has. Events that send nothing out are counted past a rate, and the count is recorded.
"""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING

from caisson_lib.base.errors import CaissonError
from caisson_netgw.io.token_bucket import TokenBucket
from caisson_netgw.link.calls import unawaited
from caisson_netgw.policy.audit_cap import SUMMARY_SECONDS, summary_of
from caisson_netgw.policy.refusal import Refusal, vault_unavailable
from caisson_netgw.policy.secret import Secret
from caisson_proto.api.v1 import audit_pb2
from caisson_proto.api.v1.audit_pb2 import AuditRecord
from caisson_proto.netgw.v1.broker_pb2 import RecordRequest, UseSecretsRequest
from caisson_proto.vault.v1 import gateway_pb2

if TYPE_CHECKING:
    from caisson_proto.netgw.v1.broker_pb2_grpc import BrokerServiceAsyncStub


class SandboxAudit:
    def __init__(self, broker: "BrokerServiceAsyncStub", sandbox_id: str) -> None:
        self._broker = broker
        self._id = sandbox_id
        self._notes = TokenBucket(per_second=50, burst=1000)
        self._left_out = 0

    async def allow(self, record: AuditRecord) -> None:
        """Records traffic that is about to go out."""
        record.outcome = audit_pb2.AUDIT_OUTCOME_ALLOWED
        request = RecordRequest(sandbox_id=self._id, record=record, goes_out=True)
        try:
            await self._broker.Record(request)
        except CaissonError:
            raise vault_unavailable() from None

    async def use(self, record: AuditRecord, secrets: Sequence[Secret]) -> bool:
        """Returns once the secrets may go out, or False if the vault has newer ones."""
        record.secrets[:] = [secret.name for secret in secrets]
        use = gateway_pb2.SecretUse(record=record, revisions=[s.revision for s in secrets])
        try:
            answer = await self._broker.UseSecrets(UseSecretsRequest(sandbox_id=self._id, use=use))
        except CaissonError:
            raise vault_unavailable() from None
        if not answer.HasField("refusal"):
            return True
        refusal = answer.refusal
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
        if self._notes.take():
            self._send(record)
            return
        if not self._left_out:
            asyncio.get_running_loop().call_later(SUMMARY_SECONDS, self.summarise)
        self._left_out += 1

    def summarise(self) -> None:
        if self._left_out:
            self._send(summary_of(self._left_out))
            self._left_out = 0

    def _send(self, record: AuditRecord) -> None:
        unawaited(self._broker.Record(RecordRequest(sandbox_id=self._id, record=record)))
