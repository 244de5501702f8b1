# Generated from _async/audit.py by tools/sync_sdk.py. Do not edit.
"""`client.audit`: every egress decision, use of a secret and administrative change."""

from collections.abc import Generator
from contextlib import closing

from caisson import _vault_arguments as arguments
from caisson._arguments import whole_number
from caisson._convert import to_record
from caisson._sync.transport import Resource
from caisson.vault_records import AuditRecord, Verification
from caisson_proto.api.v1 import audit_pb2 as pb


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
            last=None if last is None else whole_number("last", last, 0, 1_000_000),
            follow=follow,
        )
        stream = self._transport.stream(request, pb.ReadAuditResponse, resumable=True)
        with closing(stream) as replies:
            for reply in replies:
                request.after = reply.cursor
                request.ClearField("last")
                for record in reply.records:
                    yield to_record(AuditRecord, record)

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
