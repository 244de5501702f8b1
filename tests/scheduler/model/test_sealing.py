import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_scheduler.model.sealing import DataKey, key_id_of, seal, unseal

KEY = DataKey(b"i" * 12, b"k" * 32)


@given(st.text(), st.binary(), st.data())
def test_a_value_opens_only_whole_and_under_its_own_key_and_label(label, value, data):
    sealed = seal(KEY, label, value)
    assert (key_id_of(sealed), unseal(KEY, label, sealed)) == (KEY.id, value)
    assert seal(KEY, label, value) != sealed
    at = data.draw(st.integers(0, len(sealed) - 1))
    flipped = sealed[:at] + bytes([sealed[at] ^ data.draw(st.integers(1, 255))]) + sealed[at + 1 :]
    for attempt in (
        (KEY, label, flipped),
        (KEY, label, sealed[:at]),
        (KEY, label + "x", sealed),
        (DataKey(KEY.id, b"o" * 32), label, sealed),
    ):
        with pytest.raises(ValueError):
            unseal(*attempt)
