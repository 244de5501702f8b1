from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.base.errors import CaissonError
from caisson_scheduler.model.metering import Period, Reading, consumed, period
from caisson_scheduler.model.timestamps import EPOCH

NOW = datetime(2026, 3, 1, 12, 30, tzinfo=UTC)
moments = st.datetimes(timezones=st.just(UTC))
nearby = st.integers(0, 10**12).map(lambda count: NOW + timedelta(microseconds=count))


@given(st.none() | moments, st.none() | moments)
def test_a_period_runs_between_whole_hours_or_up_to_now(since, until):
    if since and until and since > until:
        with pytest.raises(CaissonError, match="later than"):
            period(since, until, NOW)
        return
    found = period(since, until, NOW)
    assert found.since <= found.until <= min(until or NOW, NOW)
    assert found.since <= (since or EPOCH)
    assert all(end == NOW or not (end.minute or end.second) for end in found)


@given(st.lists(nearby, min_size=3, max_size=3).map(sorted), st.integers(0, 64), st.integers(0, 64))
def test_adjacent_periods_add_up_and_parked_cpus_are_free(times, running, parked):
    reading = Reading(NOW, cpus=running + parked, parked_cpus=parked)
    first, second = (consumed(reading, reading, Period(*ends)) for ends in (times[:2], times[1:]))
    expected = running * (times[2] - times[0]).total_seconds()
    assert first.cpu_seconds + second.cpu_seconds == pytest.approx(expected)
