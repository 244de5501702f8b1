from hypothesis import given
from hypothesis import strategies as st

from caisson_api.model.tokens import Claim, Purpose, claim_of, derive

KEY = bytes(32)
ascii_text = st.text(st.sampled_from("ab1_~.-"), min_size=1, max_size=12)
claims = st.builds(Claim, ascii_text, st.from_regex(r"key_[0-9a-f]{16}", fullmatch=True))


@given(claims, st.sampled_from(Purpose))
def test_a_token_gives_back_its_claim_for_its_own_purpose_and_key(claim, purpose):
    token = derive(KEY, purpose, claim)
    assert claim_of(KEY, purpose, token) == claim
    assert not claim_of(b"another", purpose, token)
    assert [each for each in Purpose if claim_of(KEY, each, token)] == [purpose]


@given(claims, st.integers(0, 80), st.integers(0, 3), st.text(max_size=3))
def test_any_edit_spoils_a_token(claim, start, length, inserted):
    token = derive(KEY, Purpose.ACCESS, claim)
    edited = token[:start] + inserted + token[start + length :]
    assert bool(claim_of(KEY, Purpose.ACCESS, edited)) == (edited == token)
