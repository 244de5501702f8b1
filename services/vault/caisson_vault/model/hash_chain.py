"""The audit log's hash chain.

Each record's link is a keyed BLAKE2b of the link before it and its own bytes, so no one without the
key can edit, add or remove one unseen. The two ends are sealed with the same key, so neither can
be moved to hide a cut. Nor can a gap be forged, which is what the vault leaves of records that it
removes from the middle.
"""

import hashlib
import hmac
from collections.abc import Iterable
from typing import NamedTuple

from caisson_proto.api.v1.audit_pb2 import AuditRecord
from caisson_vault.model.audit_bounds import category_of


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
    category: int


class Gap(NamedTuple):
    """The chain went on from `after` to `last`, by records that have been removed."""

    after: Position
    last: Position
    seal: bytes


ORIGIN = Position(0, bytes(32))


class HashChain:
    def __init__(self, key: bytes) -> None:
        self._links = hashlib.blake2b(key=key, digest_size=32, person=b"caisson-link-1")
        self._seals = hashlib.blake2b(key=key, digest_size=32, person=b"caisson-seal-1")

    def _link(self, previous: bytes, body: bytes) -> bytes:
        mac = self._links.copy()
        mac.update(previous + body)
        return mac.digest()

    def seal_bytes(self, name: str, content: bytes) -> bytes:
        mac = self._seals.copy()
        mac.update(f"{name} ".encode() + content)
        return mac.digest()

    def seal(self, end: str, position: Position) -> bytes:
        return self.seal_bytes(f"{end} {position.sequence}", position.link)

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
            rows.append(
                Row(sequence, record.scope, record.sandbox_id, body, link, category_of(record))
            )
        return rows

    def is_genuine(self, gap: Gap) -> bool:
        return self.is_sealed(_gap_name(gap.after), gap.last, gap.seal)

    def gaps(self, runs: Iterable[tuple[Position, Position]], beside: Iterable[Gap]) -> list[Gap]:
        """Seals runs of records, joined with each other and with the gaps that they touch."""
        genuine = [(gap.after, gap.last) for gap in beside if self.is_genuine(gap)]
        joined: list[tuple[Position, Position]] = []
        for after, last in sorted([*runs, *genuine]):
            touches = joined and joined[-1][1] == after
            joined.append((joined.pop()[0] if touches else after, last))
        return [Gap(after, last, self.seal(_gap_name(after), last)) for after, last in joined]

    def problem(self, position: Position, row: Row | Gap) -> str | None:
        """What is wrong with the row as the next after `position`, if anything."""
        first = first_of(row)
        if first > position.sequence + 1:
            return missing(position.sequence + 1, first - 1)
        if first <= position.sequence:
            return f"Record {first} was added where the vault had removed it."
        if isinstance(row, Gap):
            sound = row.after == position and self.is_genuine(row)
            return None if sound else missing(first, row.last.sequence)
        if len(position.link) != len(ORIGIN.link) or not hmac.compare_digest(
            row.link, self._link(position.link, row.body)
        ):
            return f"Record {row.sequence} was changed, or the log was cut just before it."
        record = AuditRecord.FromString(row.body)
        if (record.sequence, record.scope, record.sandbox_id) != row[:3]:
            return f"Record {row.sequence} was moved to another place, scope or sandbox."
        return None


def _gap_name(after: Position) -> str:
    return f"gap {after.sequence} {after.link.hex()}"


def first_of(entry: Row | Gap) -> int:
    return entry.after.sequence + 1 if isinstance(entry, Gap) else entry.sequence


def end_of(entry: Row | Gap) -> Position:
    return entry.last if isinstance(entry, Gap) else Position(entry.sequence, entry.link)


def missing(first: int, last: int) -> str:
    return (
        f"Record {first} is missing." if first == last else f"Records {first}-{last} are missing."
    )
