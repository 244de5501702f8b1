"""Audit records that are committed, and not yet in the hash chain.

A writer commits one batch at a time, and numbers and seals each. So one that is changed, removed or
moved while it waits shows when the batches are chained.
"""

import hmac
from collections.abc import Iterable, Mapping
from typing import NamedTuple
from uuid import UUID

from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1.audit_pb2 import AuditRecord, ReadAuditResponse
from caisson_vault.model.hash_chain import HashChain, Position

_MAX_INDEXED = 1024


class Batch(NamedTuple):
    writer: UUID
    number: int
    body: bytes
    seal: bytes


class Progress(NamedTuple):
    """A writer's batches up to `number` are in the chain, at or before `position`."""

    writer: UUID
    number: int
    position: Position
    seal: bytes


class Opened(NamedTuple):
    records: list[AuditRecord]
    # The new last number of each writer that has one.
    numbers: dict[UUID, int]
    # Whether every batch was genuine and in its place, and none was missing.
    intact: bool


def require_storable(record: AuditRecord) -> None:
    """A record that PostgreSQL refused to index would keep all later ones out of the chain."""
    for text in (record.scope, record.sandbox_id):
        if len(text) > _MAX_INDEXED or "\0" in text or not text.isascii():
            raise CaissonError(
                Reason.INVALID_ARGUMENT,
                f"Give a sandbox id and a scope of up to {_MAX_INDEXED} ASCII characters, no NUL.",
            )


def seal_batch(
    chain: HashChain, writer: UUID, number: int, records: Iterable[AuditRecord]
) -> Batch:
    body = ReadAuditResponse(records=records).SerializeToString()
    return Batch(writer, number, body, chain.seal_bytes(f"batch {writer} {number}", body))


def seal_progress(chain: HashChain, writer: UUID, number: int, position: Position) -> Progress:
    return Progress(writer, number, position, chain.seal(f"writer {writer} {number}", position))


def is_genuine(chain: HashChain, progress: Progress) -> bool:
    sealed = seal_progress(chain, progress.writer, progress.number, progress.position)
    return hmac.compare_digest(progress.seal, sealed.seal)


def open_batches(
    chain: HashChain,
    batches: Iterable[Batch],
    chained: Mapping[UUID, int],
    committed: Mapping[UUID, int],
) -> Opened:
    """`chained` has writers' last numbers so far, and `committed` those that they must reach."""
    records: list[AuditRecord] = []
    numbers, intact = dict(chained), True
    for writer, number, body, seal in batches:
        if not hmac.compare_digest(seal, chain.seal_bytes(f"batch {writer} {number}", body)):
            intact = False
            continue
        last = numbers.get(writer, 0)
        intact &= number == last + 1
        numbers[writer] = max(last, number)
        records += ReadAuditResponse.FromString(body).records
    for writer, number in committed.items():
        if numbers.get(writer, 0) < number:
            numbers[writer], intact = number, False
    return Opened(records, dict(numbers.items() - chained.items()), intact)
