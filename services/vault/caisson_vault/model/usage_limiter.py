"""Decides whether a secret may be used, by its grant and limits.

A limiter holds what the database held at one position of the audit chain, for the sandboxes that
have been added to it, and stays true for as long as only its own verdicts are committed.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from caisson_proto.api.v1 import audit_pb2 as audit
from caisson_proto.vault.v1 import gateway_pb2 as gateway
from caisson_vault.model.limits import AppliedLimit, Meter, spend

# The id of a secret or limit, and the sandbox if that counts each on its own.
MeterKey = tuple[int, str]
# The ids of a worker and of one of its spools.
SpoolKey = tuple[str, str]


class UsageUpdate(NamedTuple):
    """What is committed together with records."""

    meters: dict[MeterKey, Meter]
    delivered: dict[SpoolKey, int]


class SecretLimits(NamedTuple):
    """A granted secret, with every limit that its use by one sandbox counts against."""

    revision: int
    charges: dict[MeterKey, AppliedLimit]


class SandboxLimits(NamedTuple):
    scope: str
    worker_id: str
    secrets: dict[str, SecretLimits]


class UsageLimiter:
    def __init__(self) -> None:
        # None for a sandbox that is known to have no grant.
        self.sandboxes: dict[str, SandboxLimits | None] = {}
        self.meters: dict[MeterKey, Meter] = {}
        self.delivered: dict[SpoolKey, int] = {}
        self._changed = UsageUpdate({}, {})

    def unknown(self, sandbox_ids: Iterable[str]) -> list[str]:
        return [sandbox_id for sandbox_id in sandbox_ids if sandbox_id not in self.sandboxes]

    def take_changed(self) -> UsageUpdate:
        changed, self._changed = self._changed, UsageUpdate({}, {})
        return changed

    def new_records(
        self, spool: SpoolKey, numbers: Sequence[int], records: Sequence[audit.AuditRecord]
    ) -> Sequence[audit.AuditRecord]:
        """Those of a spool's records that the log does not have yet."""
        repeated = bisect_right(numbers, self.delivered[spool])
        if repeated < len(numbers):
            self.delivered[spool] = self._changed.delivered[spool] = numbers[-1]
        return records[repeated:]

    def decide(
        self, use: gateway.SecretUse, now: float
    ) -> tuple[audit.AuditRecord | None, gateway.Refusal | None]:
        """Counts the use if it may go out. Gives what to record, and the refusal if it may not."""
        record = use.record
        sandbox = self.sandboxes[record.sandbox_id]
        secrets = sandbox.secrets if sandbox and sandbox.worker_id == record.worker_id else {}
        if sandbox:
            record.scope = sandbox.scope
        charges: dict[MeterKey, AppliedLimit] = {}
        for name, revision in zip(record.secrets, use.revisions, strict=True):
            secret = secrets.get(name)
            if secret is None:
                reason = f"The secret {name[:128]} was revoked, or this sandbox was not granted it."
                refusal = gateway.Refusal(kind=gateway.REFUSAL_KIND_REVOKED, message=reason)
                return _refused(record, audit.AUDIT_OUTCOME_DENIED, "", reason), refusal
            if secret.revision != revision:
                reason = f"The secret {name} has changed."
                return None, gateway.Refusal(kind=gateway.REFUSAL_KIND_STALE, message=reason)
            charges.update(secret.charges)
        if excess := spend([(bound, self.meters[key]) for key, bound in charges.items()], now):
            reason = f"The {excess.rule} has been reached."
            refusal = gateway.Refusal(
                kind=gateway.REFUSAL_KIND_LIMITED,
                message=reason,
                retry_after_seconds=excess.retry_after,
            )
            return _refused(record, audit.AUDIT_OUTCOME_LIMITED, excess.rule, reason), refusal
        for key in charges:
            self._changed.meters[key] = self.meters[key]
        record.outcome = audit.AUDIT_OUTCOME_ALLOWED
        return record, None


def _refused(
    record: audit.AuditRecord, outcome: audit.AuditOutcome.ValueType, rule: str, reason: str
) -> audit.AuditRecord:
    """A copy, since the use is decided again if another writer commits first."""
    copy = audit.AuditRecord()
    copy.CopyFrom(record)
    copy.outcome, copy.rule, copy.reason = outcome, rule, reason
    return copy
