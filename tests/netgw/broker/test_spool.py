import asyncio
import os

from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.base.errors import CaissonError, Reason
from caisson_netgw.broker import audit_queue as audit
from caisson_netgw.broker import spool
from caisson_netgw.broker.spool import Spool, frame, unframe
from caisson_proto.api.v1.audit_pb2 import AUDIT_KIND_DROPPED, AuditRecord
from caisson_proto.vault.v1.gateway_pb2 import RecordEgressResponse


@given(st.lists(st.binary(min_size=1, max_size=20)), st.integers(0, 200), st.integers(0, 30))
def test_a_torn_or_zeroed_tail_loses_only_itself(bodies, length, zeros):
    data = b"".join(map(frame, bodies))[:length]
    whole = sum(len(b"".join(map(frame, bodies[: n + 1]))) <= length for n in range(len(bodies)))
    assert list(unframe(data)) == bodies[:whole]
    padded = list(unframe(data + bytes(zeros)))
    assert len(padded) >= whole and padded == bodies[: len(padded)]


def started(folder):
    made = Spool(folder)
    return made, [(spool_id, record.sequence) for spool_id, record in made.recover()]


def test_segments_stay_until_the_vault_has_all_of_them(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "SEGMENT_BYTES", 15)
    first, _ = started(tmp_path)
    for _ in range(5):
        first.append(AuditRecord())
    first.release(first.id, 3)
    first.close()
    second, left = started(tmp_path)
    assert left == [(first.id, 3), (first.id, 4), (first.id, 5)]
    second.append(AuditRecord())
    second.release(first.id, 5)
    assert started(tmp_path)[1] == [(second.id, 1)]
    second.release(second.id, 1)
    second.close()
    assert not list(tmp_path.iterdir())


def test_a_short_write_spoils_no_other_record(tmp_path, monkeypatch):
    made, _ = started(tmp_path)
    made.append(AuditRecord())
    with monkeypatch.context() as patch:
        pwrite = os.pwrite
        patch.setattr(os, "pwrite", lambda fd, data, offset: pwrite(fd, data[:30], offset))
        made.append(AuditRecord(path="/" * 50))
    made.append(AuditRecord())
    made.close()
    assert started(tmp_path)[1] == [(made.id, 1), (made.id, 3)]


async def test_a_rejected_record_becomes_a_count_and_takes_no_other_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr(audit, "_RETRY_SECONDS", 0)
    taken = []

    class AuditSender:
        async def deliver(self, batch):
            if any(record.host == "bad" for record in batch.records):
                raise CaissonError(Reason.INVALID_ARGUMENT, "No.")
            taken.extend(batch.records)
            return RecordEgressResponse()

    made = Spool(tmp_path)
    log = audit.AuditQueue(AuditSender(), made, "w1")
    for host in ("a", "bad", "c"):
        audit.SandboxRecords(log, "box").add(AuditRecord(host=host))
    sending = asyncio.create_task(log.run())
    await log.flush(30)
    sending.cancel()
    made.close()
    assert [record.host for record in taken] == ["a", "", "c"]
    assert (taken[1].kind, taken[1].sandbox_id, taken[1].count) == (AUDIT_KIND_DROPPED, "box", 1)
