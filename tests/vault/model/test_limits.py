from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.base.errors import CaissonError
from caisson_vault.model.limits import AppliedLimit, Meter, Rate, normalise_rate, parse_rate, spend

rates = st.builds(Rate, st.integers(1, 5), st.sampled_from([1, 60, 90]))
moments = st.lists(st.integers(0, 400).map(lambda n: n * n / 4096), max_size=80).map(accumulate)


@pytest.mark.parametrize(
    ("text", "expected"),
    [(" 10 / Minute ", "10/min"), ("5 per s", "5/s"), ("9/120m", "9/2hour"), ("1/90s", "1/90s")],
)
def test_a_rate_has_one_spelling(text, expected):
    assert normalise_rate(text) == expected


@pytest.mark.parametrize(
    "text", ["10", "0/s", "1/0s", "-1/s", "1.5/s", "1/ms", "1/month", "1/400d"]
)
def test_other_text_is_not_a_rate(text):
    with pytest.raises(CaissonError, match="10/min"):
        parse_rate(text)


@given(st.builds(Rate, st.integers(1, 10**11), st.integers(1, 366 * 86400)))
def test_a_rate_reads_back(rate):
    assert parse_rate(str(rate)) == rate


@given(rates, moments)
def test_no_period_holds_more_than_the_rate_and_refusals_are_earned(rate, times):
    bound, meter, passed = AppliedLimit("", rate, None), Meter(), []
    for now in times:
        excess = spend([(bound, meter)], now)
        if excess is None:
            passed.append(now)
            assert sum(now - then < rate.seconds for then in passed) <= rate.requests
        else:
            assert sum(now - then <= rate.seconds * 61 / 60 for then in passed) >= rate.requests
            later = Meter(meter.uses, list(meter.times), list(meter.counts))
            assert later.excess(bound, now + excess.retry_after) is None
    assert meter.uses == len(passed)


def test_a_meter_stays_small_at_any_rate():
    bound, meter = AppliedLimit("", Rate(10**9, 60), None), Meter()
    for tick in range(20_000):
        assert spend([(bound, meter)], tick / 100) is None
    assert len(meter.times) <= 61


def test_a_lowered_rate_waits_for_enough_uses_to_age():
    meter = Meter(3, [0.0, 10.0, 20.0], [1, 1, 1])
    assert meter.excess(AppliedLimit("", Rate(2, 60), None), 30).retry_after == 40


@given(st.lists(st.integers(0, 6), min_size=1, max_size=4))
def test_the_smallest_budget_binds_and_a_refused_use_costs_no_other(budgets):
    meters = [(AppliedLimit("", None, budget), Meter()) for budget in budgets]
    assert [spend(meters, 0) for _ in range(8)].count(None) == min(budgets)
    assert {meter.uses for _, meter in meters} == {min(budgets)}
