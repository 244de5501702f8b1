"""The benchmark of two vaults, small. It fails by itself if a count or the log is wrong."""

import pytest

from caisson_bench.scale import vaults
from tests.support.size import only_full


@only_full
@pytest.mark.postgres
def test_each_setup_is_compared_with_one_vault_and_the_delay_applies():
    figures = {each.name: each for each in vaults.measure(vaults.Size(rounds=1, seconds=0.3))}
    assert all(each.ratio and each.baseline_name == "one vault" for each in figures.values())
    assert figures["A use, p50, two vaults and 50 creates/s, 2 ms added"].value >= 2
