"""Which audit records go when a tenant has too many, and what is kept of them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from enum import IntEnum
from typing import Any, NamedTuple

from google.protobuf.timestamp_pb2 import Timestamp

from caisson_lib.model.scopes import tenant_of
from caisson_proto.api.v1 import audit_pb2 as audit
from caisson_proto.api.v1.audit_pb2 import AuditRecord
from caisson_vault.model.secrets import MEMBER_PREFIX

SUMMARY_ACTION = "audit.trim"
_ROUTINE_ACTIONS = ("grant.", "authority.", "audit.", "scope.create", "secret.mint")
_OUTCOMES = frozenset(audit.AuditOutcome.values())
# What summaries tell apart, from the most detail to the least.
_DETAILS = (
    ("scope", "sandbox_id", "key_id", "host"),
    ("scope", "sandbox_id", "key_id"),
    ("scope",),
    (),
)

# A record's scope and sandbox.
Owner = tuple[str, str]


class Category(IntEnum):
    """Each has a bound of its own, so that a flood of one kind removes no other kind."""

    UNBOUNDED = 0
    TRAFFIC = 1
    REFUSALS = 2
    SECRET_USES = 3
    # Changes that need no admin: whatever a key with the role `use`, or a worker, can cause.
    ROUTINE = 4
    CHANGES = 5
    SUMMARIES = 6


def category_of(record: AuditRecord) -> Category:
    if action := record.action:
        if action == SUMMARY_ACTION:
            return Category.SUMMARIES
        routine = action.startswith(_ROUTINE_ACTIONS) or record.subject.startswith(MEMBER_PREFIX)
        return Category.ROUTINE if routine else Category.CHANGES
    if record.outcome != audit.AUDIT_OUTCOME_ALLOWED:
        return Category.REFUSALS
    return Category.SECRET_USES if record.secrets else Category.TRAFFIC


class _Cut(NamedTuple):
    """Keeps only the newest records: of one sandbox, of one scope, or of all."""

    keep: int
    sandbox_id: str | None = None
    scope: str | None = None


def target_of(bound: int) -> int:
    return bound - bound // 10


def surplus(owners: Mapping[int, Owner], bound: int) -> list[int]:
    """The sequences of the records to remove."""
    left, unwanted = dict(owners), []
    while cut := _next_cut(Counter(left.values()), bound):
        named = sorted(
            sequence
            for sequence, (scope, sandbox_id) in left.items()
            if cut.scope in (None, scope) and cut.sandbox_id in (None, sandbox_id)
        )
        for sequence in named[: len(named) - cut.keep]:
            unwanted.append(sequence)
            del left[sequence]
    return unwanted


def _next_cut(counts: Mapping[Owner, int], bound: int) -> _Cut | None:
    """A step towards nine tenths of the bound, given the counts by scope and sandbox.

    A sandbox with over a tenth of it loses its own records first, and then a scope with over half.
    """
    target = target_of(bound)
    excess = sum(counts.values()) - target
    if excess <= 0:
        return None
    scopes, sandboxes = Counter[str](), Counter[str]()
    for (scope, sandbox_id), count in counts.items():
        scopes[scope] += count
        if sandbox_id:
            sandboxes[sandbox_id] += count
    for sandbox_id, count in sandboxes.most_common(1):
        if count > bound // 10:
            return _Cut(max(bound // 10, count - excess), sandbox_id=sandbox_id)
    ((scope, count),) = scopes.most_common(1)
    return (
        _Cut(max(bound // 2, count - excess), scope=scope) if count > bound // 2 else _Cut(target)
    )


def summarise(records: Sequence[AuditRecord]) -> list[AuditRecord]:
    """Counts to stand for the records, in as much detail as still saves room.

    The tenant, the outcome and each secret that was used are always kept. A record with two
    secrets counts for each.
    """
    for details in _DETAILS:
        summaries = _summaries(records, details)
        if len(summaries) <= max(len(records) // 4, 8):
            break
    for summary in summaries:
        first, last = _time_text(summary.since), _time_text(summary.until)
        summary.reason = f"{summary.subject} records of {first} to {last} were removed for room."
    return summaries


def _summaries(records: Sequence[AuditRecord], details: Sequence[str]) -> list[AuditRecord]:
    found: dict[tuple[object, ...], AuditRecord] = {}
    for record in records:
        if record.action == SUMMARY_ACTION:
            subject, since, until = record.subject, record.since, record.until
        else:
            subject, since, until = record.action or _kind_name(record), record.time, record.time
        outcome = record.outcome if record.outcome in _OUTCOMES else audit.AUDIT_OUTCOME_UNSPECIFIED
        kept: dict[str, Any] = {"scope": tenant_of(record.scope), "outcome": outcome}
        kept.update((name, getattr(record, name)) for name in details)
        named = details or outcome == audit.AUDIT_OUTCOME_ALLOWED
        carried = record.secrets if named and record.kind != audit.AUDIT_KIND_ADMIN else ()
        # The members of header sets have names without number, which no summary could shrink.
        names = {"headers" if name.startswith(MEMBER_PREFIX) else name for name in carried}
        for name in sorted(names) or [""]:
            key = (subject, name, *kept.values())
            if (summary := found.get(key)) is None:
                summary = found[key] = AuditRecord(
                    kind=audit.AUDIT_KIND_DROPPED,
                    action=SUMMARY_ACTION,
                    subject=subject,
                    secrets=[name] if name else [],
                    since=since,
                    until=until,
                    **kept,
                )
            summary.count = min(summary.count + (record.count or 1), 2**63)
            if since.seconds < summary.since.seconds:
                summary.since.CopyFrom(since)
            if until.seconds >= summary.until.seconds:
                summary.until.CopyFrom(until)
    return list(found.values())


def _time_text(moment: Timestamp) -> str:
    return f"{datetime.fromtimestamp(moment.seconds, UTC):%FT%TZ}"


def _kind_name(record: AuditRecord) -> str:
    kind = record.kind if record.kind in audit.AuditKind.values() else audit.AUDIT_KIND_UNSPECIFIED
    return audit.AuditKind.Name(kind).removeprefix("AUDIT_KIND_").lower()
