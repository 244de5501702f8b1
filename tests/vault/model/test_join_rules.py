from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.base.errors import CaissonError
from caisson_vault.model.join_rules import decide_join, require_member

JOINS = st.tuples(st.sampled_from("ab"), st.sampled_from([b"k1", b"k2"]), st.sampled_from("xy"))


@given(st.lists(JOINS | st.sampled_from("ab")), st.integers(0, 3))
def test_tokens_admit_no_more_than_their_uses_and_a_name_has_one_holder(steps, uses):
    members, left, certified = {}, {"x": uses, "y": None}, {}
    for step in steps:
        if isinstance(step, str):
            if step in members:
                members[step] = replace(members[step], dismissed=True)
            continue
        name, key, token = step
        with suppress(CaissonError):
            admitted = decide_join(members.get(name), name, key, token, left[token])
            assert token == "x"
            left[token] -= admitted != members.get(name)
            members[name] = admitted
            assert certified.setdefault((name, admitted.generation), key) == key
    assert len(certified) == uses - left["x"] <= uses
    for name, generation in certified:
        held = members[name]
        if held.dismissed or generation < held.generation:
            with pytest.raises(CaissonError, match="was removed"):
                require_member(held, name, generation)
        else:
            assert require_member(held, name, generation) == held
