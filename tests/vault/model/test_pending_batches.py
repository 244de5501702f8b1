from uuid import UUID

from hypothesis import given, settings
from hypothesis import strategies as st

from caisson_proto.api.v1.audit_pb2 import AuditRecord
from caisson_vault.model.hash_chain import HashChain
from caisson_vault.model.pending_batches import open_batches, seal_batch

CHAIN = HashChain(bytes(32))


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.integers(0, 2), min_size=1, max_size=6), st.data())
def test_batches_are_intact_only_if_each_writer_has_all_of_its_own_in_order(writers, data):
    committed, batches = {}, []
    for index, writer in enumerate(UUID(int=each) for each in writers):
        committed[writer] = number = committed.get(writer, 0) + 1
        batches.append(seal_batch(CHAIN, writer, number, [AuditRecord(path=str(index))]))
    forged = batches[0]._replace(body=batches[0].body + b"\n\0")
    found = data.draw(st.permutations(batches) | st.lists(st.sampled_from([*batches, forged])))

    opened = open_batches(CHAIN, found, {}, committed)

    def by_writer(some):
        return sorted(some, key=lambda batch: batch.writer)

    assert opened.intact == (by_writer(found) == by_writer(batches))
    assert opened.numbers == committed
    genuine = [str(batches.index(batch)) for batch in found if batch != forged]
    assert [record.path for record in opened.records] == genuine
