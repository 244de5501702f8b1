import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_vmm.model.variables import ExpansionError, expand


@given(st.text("ab$\\{}:-+'\" =", max_size=20))
def test_escaped_text_stays_text(text):
    assert expand(re.sub(r"[\\$}]", r"\\\g<0>", text), {"a": "x"}) == text


def test_variables_expand_as_in_docker():
    text = r"$A ${A}b ${NO:-${A}} ${EMPTY:-d}${EMPTY-d} ${A:+set}${NO:+set} \$A"
    assert expand(text, {"A": "1", "EMPTY": ""}) == "1 1b 1 d set $A"
    with pytest.raises(ExpansionError, match="longer than"):
        expand("$A" * 100, {"A": "x" * 1000})
