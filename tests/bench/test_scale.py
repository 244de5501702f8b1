"""The scale benchmark, small. Its counts of rows are checked here, and none of its times."""

import pytest

from caisson_bench import scale
from tests.support.size import only_full

SIZE = scale.Size(workers=2, live=50, ended=20_000, rounds=1, samples=2, burst=8, watch_seconds=0.2)


@only_full
@pytest.mark.postgres
def test_only_a_search_of_ended_sandboxes_reads_them_all():
    values = {figure.name: figure.value for figure in scale.measure(SIZE)}
    assert values["Most rows read by a search of ended sandboxes"] >= SIZE.ended
    assert values["Most rows read by any other statement"] < SIZE.ended / 10


@only_full
@pytest.mark.postgres
def test_the_relay_delays_and_the_locks_that_creates_take_are_seen():
    size = scale.Size(workers=6, rounds=1, crowd=8, crowd_burst=100)
    values = {figure.name: figure.value for figure in scale.measure_throughput(size)}
    assert values["Round trip, 2 ms added"] >= 2
    for lock in ("the busiest worker", "a quota's busiest slot", "the event counter"):
        assert values[f"Lock on {lock}, 2 ms added"] + values[f"Lock on {lock}, no delay"] > 0
