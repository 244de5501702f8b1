"""Counts what the audit log has committed, which includes all of the gateways' decisions."""

import collections
from collections.abc import Iterable

from prometheus_client import Counter

from caisson_proto.api.v1.audit_pb2 import (
    AUDIT_KIND_REQUEST,
    AUDIT_OUTCOME_ALLOWED,
    AuditKind,
    AuditOutcome,
    AuditRecord,
)

ALTERATIONS = Counter("caisson_audit_alterations", "Times that a write found the log altered.")
_RECORDS = Counter("caisson_audit_records", "Records committed.", ["kind", "outcome"])
_USES = Counter("caisson_secret_uses", "Requests that were allowed to carry secrets.")
_KINDS = {number: name.removeprefix("AUDIT_KIND_").lower() for name, number in AuditKind.items()}
_OUTCOMES = {
    number: name.removeprefix("AUDIT_OUTCOME_").lower() for name, number in AuditOutcome.items()
}
_SERIES = {
    (kind, outcome): _RECORDS.labels(_KINDS[kind], _OUTCOMES[outcome])
    for kind in _KINDS
    for outcome in _OUTCOMES
    if kind and outcome
}


def count_records(records: Iterable[AuditRecord]) -> None:
    counts = collections.Counter((r.kind, r.outcome, bool(r.secrets)) for r in records)
    for (kind, outcome, has_secrets), count in counts.items():
        if series := _SERIES.get((kind, outcome)):
            series.inc(count)
        if has_secrets and (kind, outcome) == (AUDIT_KIND_REQUEST, AUDIT_OUTCOME_ALLOWED):
            _USES.inc(count)
