from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from caisson_proto.api.v1.audit_pb2 import AUDIT_KIND_REQUEST, AUDIT_OUTCOME_ALLOWED, AuditRecord
from caisson_vault.model.audit_bounds import Category, category_of, summarise, surplus

OWNERS = st.tuples(st.sampled_from("abc"), st.integers(0, 30)).map(lambda o: (o[0], f"{o}"))
RECORDS = st.builds(
    AuditRecord,
    kind=st.just(AUDIT_KIND_REQUEST),
    outcome=st.integers(1, 2),
    scope=st.sampled_from(["a", "a/x", "a/y", "b"]),
    sandbox_id=st.text("xy", max_size=4),
    host=st.text("hk", max_size=4),
    secrets=st.sets(st.sampled_from("STU")),
    time=st.fixed_dictionaries({"seconds": st.integers(1, 10**10)}),
)


def trimmed(log, bound):
    """The log is each record's scope and sandbox, oldest first."""
    doomed = set(surplus(dict(enumerate(log)), bound))
    return [owner for index, owner in enumerate(log) if index not in doomed]


@given(st.lists(OWNERS, max_size=60), st.integers(1, 60), st.integers(0, 200))
def test_a_flood_leaves_the_others_four_fifths_of_the_bound(others, bound, flood):
    kept = trimmed(others + [("a", "loud")] * flood, bound)
    assert len(kept) == min(len(others) + flood, bound - bound // 10)
    survivors = [owner for owner in kept if owner[1] != "loud"]
    assert len(survivors) >= min(len(others), bound * 4 // 5)


def test_a_scope_of_many_sandboxes_loses_its_records_before_its_sibling():
    quiet = [("acme/quiet", str(n)) for n in range(30)]
    kept = trimmed(quiet + [("acme/busy", f"b{n}") for n in range(500)], 100)
    assert kept[:30] == quiet


def uses(records):
    found = Counter()
    for record in records:
        for name in record.secrets if record.outcome == AUDIT_OUTCOME_ALLOWED else ():
            found[record.scope.partition("/")[0], name] += record.count or 1
    return found


@given(st.lists(RECORDS, min_size=1, max_size=40))
def test_summaries_of_summaries_still_count_every_use_and_span_its_time(records):
    twice = summarise(summarise(records[:20]) + summarise(records[20:]))
    assert uses(twice) == uses(records)
    assert {category_of(summary) for summary in twice} == {Category.SUMMARIES}
    times = [record.time.seconds for record in records]
    assert min(summary.since.seconds for summary in twice) == min(times)
    assert max(summary.until.seconds for summary in twice) == max(times)


def test_summaries_shrink_whatever_scopes_outcomes_and_names_a_worker_makes_up():
    records = [AuditRecord(scope=f"a/{n}", outcome=n + 9, secrets=[f"S{n}"]) for n in range(100)]
    assert [(summary.scope, summary.count) for summary in summarise(records)] == [("a", 100)]
