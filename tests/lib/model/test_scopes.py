import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.model.scopes import MAX_DEPTH, lineage, parse_scope, requested_scope, within

# Names that are prefixes of each other, which is where a comparison of strings goes wrong.
SCOPES = st.lists(st.sampled_from(["a", "ab", "a-b", "b"]), max_size=4).map("/".join)


@given(SCOPES, SCOPES)
def test_a_scope_is_within_exactly_its_lineage(scope, other):
    assert within(scope, other) == (other in lineage(scope))


@given(SCOPES, SCOPES)
def test_a_request_never_leaves_the_callers_scope(wanted, own):
    try:
        assert own in lineage(requested_scope(wanted, own))
    except CaissonError as error:
        assert error.reason == Reason.PERMISSION_DENIED
        assert own not in lineage(wanted)


@given(SCOPES)
def test_a_scope_as_people_type_it_is_the_same_scope(scope):
    assert parse_scope(f" /{scope.upper()}/\n") == scope


def test_lineage_is_nearest_first():
    assert lineage("a/b") == ["a/b", "a", ""]


@pytest.mark.parametrize("text", ["a//b", "a/../b", "a b", "a%", "a" * 64, "a/" * MAX_DEPTH + "a"])
def test_what_is_no_scope_is_refused(text):
    with pytest.raises(CaissonError, match="is not a scope"):
        parse_scope(text)
