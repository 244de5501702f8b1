"""Which audit records a search wants."""

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.policy import parse_host
from caisson_proto.api.v1.audit_pb2 import AUDIT_KIND_ADMIN, AuditRecord, SearchAuditRequest

# How far ahead of the vault's clock a worker's may be.
_SKEW_SECONDS = 3600


class AuditQuery:
    def __init__(self, request: SearchAuditRequest) -> None:
        self._text = request.text.strip().casefold()
        host = request.host.strip()
        self._below = host.startswith("*.")
        self._host = _host(host.removeprefix("*.")) if host else ""
        self._outcomes, self._kinds = set(request.outcomes), set(request.kinds)
        since, until = request.since, request.until
        self._since = (since.seconds, since.nanos) if request.HasField("since") else None
        self._until = (until.seconds, until.nanos) if request.HasField("until") else None
        if self._since and self._until and self._since > self._until:
            raise CaissonError(Reason.INVALID_ARGUMENT, "since is later than until. Swap them.")

    def matches(self, record: AuditRecord) -> bool:
        return (
            (not self._outcomes or record.outcome in self._outcomes)
            and (not self._kinds or record.kind in self._kinds)
            and (not self._host or self._covers(record.host))
            and (not self._since or (record.time.seconds, record.time.nanos) >= self._since)
            and (not self._until or (record.time.seconds, record.time.nanos) < self._until)
            and (not self._text or self._text in _text_of(record).casefold())
        )

    def ends_at(self, record: AuditRecord) -> bool:
        """Whether no earlier record can match.

        A gateway's records can arrive long after their time, but a change's time is its commit's.
        """
        return (
            self._since is not None
            and record.kind == AUDIT_KIND_ADMIN
            and record.time.seconds + _SKEW_SECONDS < self._since[0]
        )

    def _covers(self, host: str) -> bool:
        return host.endswith(f".{self._host}") if self._below else host == self._host


def _host(text: str) -> str:
    try:
        return parse_host(text).text
    except CaissonError:
        raise CaissonError(
            Reason.INVALID_ARGUMENT,
            f"{text!r} is not a host. Write one such as api.example.com or *.example.com, with no "
            "port, or search for it as text.",
        ) from None


def _text_of(record: AuditRecord) -> str:
    """The URL is there with and without its port, as people write it both ways."""
    host = f"[{record.host}]" if ":" in record.host else record.host
    origin, path = f"{record.method} {record.protocol}://{host}", record.path
    urls = (f"{origin}{path}", f"{origin}:{record.port}{path}") if host else ()
    ids = (record.sandbox_id, record.key_id, record.trace_id)
    words = (record.rule, record.reason, record.action, record.subject, *record.secrets)
    return "\n".join((*urls, *ids, *words))
