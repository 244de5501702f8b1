import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_netgw.secrets.redact.multi_search import MAX_COMPILED, MultiSearch

strings = st.binary(min_size=1, max_size=12) | st.text("ab.*\\\0", min_size=1).map(str.encode)


@given(st.lists(strings, max_size=12), st.data())
def test_it_agrees_with_a_plain_search(sought, data):
    search = MultiSearch(sought)
    near = [each for s in sought for each in (s, s[1:], s[:-1], s.swapcase())]
    for _ in range(3):
        text = b"".join(data.draw(st.lists(strings | st.sampled_from([b"", *near]), max_size=4)))
        assert search.found_in(text) == any(each in text for each in sought)


# Hyperscan chooses its method by the number of strings, and reads in blocks.
@pytest.mark.parametrize("count", [1, 4, 40, 120])
@pytest.mark.parametrize("size", [9, 40, 300, MAX_COMPILED, MAX_COMPILED + 1, 48 * 1024])
def test_a_string_is_found_at_any_offset_and_one_wrong_byte_is_not(count, size):
    chance = random.Random(count * size)
    sought = [chance.randbytes(size).hex()[:size].encode() for _ in range(count)]
    search, filler = MultiSearch(sought), chance.randbytes(70_000)
    for before in (*range(70), 65_535, len(filler)):
        string, after = chance.choice(sought), filler[: chance.choice([0, 1, 33])]
        assert search.found_in(filler[:before] + string + after)
        wrong = bytearray(string)
        wrong[chance.randrange(size)] = ord("!")
        assert not search.found_in(filler[:before] + wrong + after)
