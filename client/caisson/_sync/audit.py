# Generated from _async/audit.py by tools/sync_sdk.py. Do not edit.
"""`client.audit`: every egress decision, use of a secret and administrative change."""

from collections.abc import Generator, Iterable
from contextlib import closing
from datetime import datetime

from caisson._inputs import arguments
from caisson._model.convert import to_record
from caisson._sync.transport import Resource
from caisson.records.vault import AuditRecord, Verification
from caisson_proto.api.v1 import audit_pb2 as pb

_PAGE_SIZE = 500


class Audit(Resource):
    def records(
        self,
        sandbox_id: str | None = None,
        *,
        scope: str | None = None,
        after: int = 0,
        last: int | None = None,
        follow: bool = False,
    ) -> Generator[AuditRecord, None]:
        """Yields records, oldest first: those past sequence `after`, or only the `last` few.

        With `follow`, it waits for new ones, and misses none when the server restarts.
        """
        request = pb.ReadAuditRequest(
            sandbox_id=sandbox_id or "",
            scope=arguments.scope(scope),
            after=arguments.sequence(after),
            last=None if last is None else arguments.whole_number("last", last, 0, 1_000_000),
            follow=follow,
        )
        stream = self._transport.stream(request, pb.ReadAuditResponse, resumable=True)
        with closing(stream) as replies:
            for reply in replies:
                request.after = reply.cursor
                request.ClearField("last")
                for record in reply.records:
                    yield to_record(AuditRecord, record)

    def search(
        self,
        text: str = "",
        *,
        sandbox_id: str | None = None,
        scope: str | None = None,
        host: str | None = None,
        outcomes: Iterable[str] = (),
        kinds: Iterable[str] = (),
        since: datetime | None = None,
        until: datetime | None = None,
        after: int = 0,
        limit: int | None = None,
    ) -> Generator[AuditRecord, None]:
        """Yields the records that meet every condition, newest first. The server finds them.

        Args:
            text: Found anywhere in the method and URL, rule, reason, secrets' names, action,
                subject or ids. Case is ignored, and no character is special.
            host: A whole name or address, or `*.example.com`.
            outcomes, kinds: Any of these, such as `denied` or `request`.
            after: Only records with a higher sequence.
        """
        left = None if limit is None else arguments.whole_number("limit", limit, 1, 2**63 - 1)
        request = pb.SearchAuditRequest(
            text=text,
            sandbox_id=sandbox_id or "",
            scope=arguments.scope(scope),
            host=host or "",
            outcomes=arguments.outcomes(outcomes),
            kinds=arguments.kinds(kinds),
            since=arguments.moment(since),
            until=arguments.moment(until),
            after=arguments.sequence(after),
            page_size=min(left or _PAGE_SIZE, _PAGE_SIZE),
        )
        with closing(self._transport.pages(request, pb.SearchAuditResponse)) as pages:
            for page in pages:
                for record in page.records[:left]:
                    yield to_record(AuditRecord, record)
                if left is not None and (left := left - len(page.records)) <= 0:
                    return

    def verify(self, *, after: int = 0) -> Verification:
        """Checks the whole hash chain, up to its first problem."""
        request, records = pb.VerifyAuditRequest(after=arguments.sequence(after)), 0
        while True:
            reply = self._transport.call(request, pb.VerifyAuditResponse, repeatable=True)
            records += reply.records
            if reply.done:
                return Verification(
                    intact=reply.intact,
                    problem=reply.problem,
                    records=records,
                    last_sequence=reply.next_after,
                )
            request.after = reply.next_after
