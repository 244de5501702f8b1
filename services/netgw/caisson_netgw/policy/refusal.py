"""Why something that a guest asked for does not happen. It becomes a reply and an audit record."""

from dataclasses import dataclass

from caisson_proto.api.v1 import audit_pb2


@dataclass(eq=False)
class Refusal(Exception):
    outcome: audit_pb2.AuditOutcome.ValueType
    # Where HTTP is spoken.
    status: int
    # Shown to the guest, so it never quotes an upstream's bytes.
    message: str
    rule: str = ""
    retry_after: int = 0
    recorded: bool = False


def denied(message: str, rule: str = "") -> Refusal:
    return Refusal(audit_pb2.AUDIT_OUTCOME_DENIED, 403, message, rule)


def blocked(rule: str, message: str, status: int = 403) -> Refusal:
    """For what no policy could allow."""
    return Refusal(audit_pb2.AUDIT_OUTCOME_BLOCKED, status, message, rule)


def malformed(message: str) -> Refusal:
    return blocked("strict-http", message, 400)


def limited(rule: str, message: str) -> Refusal:
    return Refusal(audit_pb2.AUDIT_OUTCOME_LIMITED, 429, message, rule, retry_after=1)


def failed(message: str, status: int = 502) -> Refusal:
    return Refusal(audit_pb2.AUDIT_OUTCOME_FAILED, status, message)


def vault_unavailable() -> Refusal:
    message = "The gateway cannot reach the vault. Try again shortly."
    return Refusal(audit_pb2.AUDIT_OUTCOME_FAILED, 503, message, retry_after=1)
