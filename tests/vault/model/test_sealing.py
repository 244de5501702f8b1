import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.base.errors import CaissonError
from caisson_proto.api.v1.audit_pb2 import AuditRecord
from caisson_vault.model.envelopes import RootKey, rewrap, seal, unseal
from caisson_vault.model.hash_chain import ORIGIN, HashChain, Position

CHAIN = HashChain(b"k" * 32)


def flipped(data, bit):
    index, shift = divmod(bit % (8 * len(data)), 8)
    return data[:index] + bytes([data[index] ^ 1 << shift]) + data[index + 1 :]


@given(st.binary(), st.binary(), st.integers(0, 999))
def test_an_envelope_opens_only_unaltered_and_with_its_key_label_and_context(value, context, bit):
    old, new = RootKey(), RootKey()
    envelope = rewrap(old, new, seal(old, "label", value, context))
    assert unseal(new, envelope, context) == value
    for arguments in [
        (old, envelope, context),
        (new, envelope, context + b"x"),
        (new, envelope._replace(label="other"), context),
        (new, envelope._replace(ciphertext=flipped(envelope.ciphertext, bit)), context),
        (new, envelope._replace(wrapped_key=flipped(envelope.wrapped_key, bit)), context),
        (new, envelope._replace(ciphertext=envelope.ciphertext[: bit % 20]), context),
    ]:
        with pytest.raises(CaissonError):
            unseal(*arguments)


def first_problem(rows):
    position = ORIGIN
    for index, row in enumerate(rows):
        if CHAIN.problem(position, row):
            return index
        position = Position(row.sequence, row.link)
    return None


@given(st.lists(st.text(), min_size=2, max_size=6), st.integers(0, 999), st.integers(0, 999))
def test_the_chain_breaks_exactly_where_it_was_touched(paths, pick, bit):
    records = [AuditRecord(path=path) for path in paths]
    rows = CHAIN.extend(ORIGIN, records)
    assert first_problem(rows) is None
    index = pick % (len(rows) - 1)
    row, before, after = rows[index], rows[:index], rows[index + 1 :]
    for forged in [
        [row._replace(body=flipped(row.body, bit))],
        [row._replace(link=flipped(row.link, bit))],
        [row._replace(scope="other")],
        [after[0]._replace(sequence=row.sequence)],
        [],
    ]:
        assert first_problem([*before, *forged, *after]) == index
    assert first_problem(HashChain(b"j" * 32).extend(ORIGIN, records)) == 0


def test_a_seal_holds_for_one_end_at_one_position():
    seal = CHAIN.seal("head", ORIGIN)
    assert CHAIN.is_sealed("head", ORIGIN, seal)
    assert not CHAIN.is_sealed("start", ORIGIN, seal)
    assert not CHAIN.is_sealed("head", ORIGIN._replace(sequence=1), seal)
