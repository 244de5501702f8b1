"""Decides whether a secret may be used, by its grant and limits.

A limiter holds grants and limits as they were at one version of the database. Its counts leave out
what other replicas have added since they were read, so they are never too high. A refusal is
therefore right as it stands, and the database checks again that there is room for what was allowed.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from caisson_proto.api.v1 import audit_pb2 as audit
from caisson_proto.vault.v1 import gateway_pb2 as gateway
from caisson_vault.model.limits import AppliedLimit, Meter, spend

# The id of a secret or limit, and the sandbox if that counts each on its own.
MeterKey = tuple[int, str]
# The ids of a worker and of one of its spools.
SpoolKey = tuple[str, str]
# No database has it, so nothing that was decided at it can be committed.
NO_VERSION = -1


class UsageUpdate(NamedTuple):
    """What is checked and committed together with records."""

    # The revision of each grant that was decided by, or None for a sandbox without one.
    grants: dict[str, int | None]
    uses: dict[MeterKey, tuple[AppliedLimit, int]]
    # The numbers of the first and the last new record.
    spools: dict[SpoolKey, tuple[int, int]]


class SecretLimits(NamedTuple):
    """A granted secret, with every limit that its use by one sandbox counts against."""

    revision: int
    charges: dict[MeterKey, AppliedLimit]


class SandboxLimits(NamedTuple):
    revision: int
    scope: str
    worker_id: str
    secrets: dict[str, SecretLimits]


class UsageLimiter:
    def __init__(self) -> None:
        self.reset()

    def reset(self, version: int = NO_VERSION) -> None:
        self.version = version
        # None for a sandbox that is known to have no grant.
        self.sandboxes: dict[str, SandboxLimits | None] = {}
        self.meters: dict[MeterKey, Meter] = defaultdict(Meter)
        self.delivered: dict[SpoolKey, int] = {}
        self._changed = UsageUpdate({}, {}, {})

    def unknown(self, sandbox_ids: Iterable[str]) -> list[str]:
        return [sandbox_id for sandbox_id in sandbox_ids if sandbox_id not in self.sandboxes]

    def meter_keys(self, sandbox_ids: Iterable[str]) -> set[MeterKey]:
        granted = filter(None, map(self.sandboxes.get, sandbox_ids))
        return {key for each in granted for held in each.secrets.values() for key in held.charges}

    def take_changed(self) -> UsageUpdate:
        changed, self._changed = self._changed, UsageUpdate({}, {}, {})
        return changed

    def forget(self, uncommitted: UsageUpdate) -> None:
        """Drops the counts that would otherwise be too high."""
        for key in uncommitted.uses:
            del self.meters[key]
        for spool in uncommitted.spools:
            del self.delivered[spool]

    def new_records(
        self, spool: SpoolKey, numbers: Sequence[int], records: Sequence[audit.AuditRecord]
    ) -> Sequence[audit.AuditRecord]:
        """Those of a spool's records that the log does not have yet."""
        repeated = bisect_right(numbers, self.delivered.get(spool, 0))
        if repeated < len(numbers):
            first, _ = self._changed.spools.get(spool, (numbers[repeated], 0))
            self._changed.spools[spool] = first, numbers[-1]
            self.delivered[spool] = numbers[-1]
        return records[repeated:]

    def decide(
        self, use: gateway.SecretUse, now: float
    ) -> tuple[audit.AuditRecord | None, gateway.Refusal | None]:
        """Counts the use if it may go out. Gives what to record, and the refusal if it may not."""
        record = use.record
        sandbox = self.sandboxes[record.sandbox_id]
        self._changed.grants[record.sandbox_id] = sandbox.revision if sandbox else None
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
        uses = self._changed.uses
        for key, bound in charges.items():
            uses[key] = bound, uses[key][1] + 1 if key in uses else 1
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
