"""The audit log's hash chain. Pure.

Each record's link is a keyed BLAKE2b of the link before it and its own bytes, so no one without the
key can edit, add or remove one unseen. The two ends are sealed with the same key, so neither can
be moved to hide a cut.
"""

import hashlib
import hmac
from collections.abc import Iterable
from typing import NamedTuple

from caisson_proto.api.v1.audit_pb2 import AuditRecord


class Position(NamedTuple):
    """The chain as it stands after record `sequence`."""

    sequence: int
    link: bytes


class Row(NamedTuple):
    sequence: int
    scope: str
    sandbox_id: str
    body: bytes
    link: bytes


ORIGIN = Position(0, bytes(32))


class Chain:
    def __init__(self, key: bytes) -> None:
        self._links = hashlib.blake2b(key=key, digest_size=32, person=b"caisson-link-1")
        self._seals = hashlib.blake2b(key=key, digest_size=32, person=b"caisson-seal-1")

    def _link(self, previous: bytes, body: bytes) -> bytes:
        mac = self._links.copy()
        mac.update(previous + body)
        return mac.digest()

    def seal(self, end: str, position: Position) -> bytes:
        mac = self._seals.copy()
        mac.update(f"{end} {position.sequence} ".encode() + position.link)
        return mac.digest()

    def is_sealed(self, end: str, position: Position, seal: bytes) -> bool:
        return hmac.compare_digest(seal, self.seal(end, position))

    def extend(self, position: Position, records: Iterable[AuditRecord]) -> list[Row]:
        """Numbers the records, and gives their rows."""
        sequence, link = position
        rows = []
        for record in records:
            record.sequence = sequence = sequence + 1
            body = record.SerializeToString()
            link = self._link(link, body)
            rows.append(Row(sequence, record.scope, record.sandbox_id, body, link))
        return rows

    def fault(self, position: Position, row: Row) -> str | None:
        """What is wrong with the row as the next after `position`, if anything."""
        if row.sequence != position.sequence + 1:
            return missing(position.sequence + 1, row.sequence - 1)
        if len(position.link) != len(ORIGIN.link) or not hmac.compare_digest(
            row.link, self._link(position.link, row.body)
        ):
            return f"Record {row.sequence} was changed, or the log was cut just before it."
        record = AuditRecord.FromString(row.body)
        if (record.sequence, record.scope, record.sandbox_id) != row[:3]:
            return f"Record {row.sequence} was moved to another place, scope or sandbox."
        return None


def missing(first: int, last: int) -> str:
    return (
        f"Record {first} is missing." if first == last else f"Records {first}-{last} are missing."
    )
