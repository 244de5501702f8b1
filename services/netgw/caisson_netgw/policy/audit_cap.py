"""The record that stands for those that were left out."""

from caisson_proto.api.v1 import audit_pb2

SUMMARY_SECONDS = 1


def summary_of(count: int) -> audit_pb2.AuditRecord:
    return audit_pb2.AuditRecord(
        kind=audit_pb2.AUDIT_KIND_DROPPED,
        outcome=audit_pb2.AUDIT_OUTCOME_LIMITED,
        rule="audit-cap",
        reason="Refusals and DNS queries came faster than they are recorded.",
        count=count,
    )
