from hypothesis import given
from hypothesis import strategies as st

from caisson_guest.model.sizing import (
    KEPT_CACHE,
    MAX_REPORTED_BLOCKS,
    MIB,
    divide,
    reporting_order,
    spare_cache,
)
from caisson_guest.services.processes.logs import MEMORY_LIMIT


@given(st.integers(32 * MIB, 2**40))
def test_commands_get_most_of_the_memory_but_never_the_agents(available):
    sizing = divide(available)
    assert available * 0.74 < sizing.command_memory_bytes < available - MEMORY_LIMIT


@given(st.integers(32 * MIB, 2**37))
def test_an_honest_guest_reports_fewer_blocks_than_its_vmm_may_have_mappings(memory):
    order = reporting_order(memory)
    assert order <= 10 and memory / (4096 << order) <= MAX_REPORTED_BLOCKS
    assert order == 4 or memory / (4096 << order - 1) > MAX_REPORTED_BLOCKS


@given(st.lists(st.integers(0, 2**32), min_size=7, max_size=7))
def test_the_cache_that_is_hot_mapped_or_unwritten_is_not_spare(sizes):
    cold, mapped, dirty, writing, shared, locked, active = sizes
    files = KEPT_CACHE + cold + mapped + dirty + writing
    meminfo = {
        b"Active(file):": min(active, files),
        b"Inactive(file):": files - min(active, files),
        b"Mapped:": mapped + shared + locked,
        b"Shmem:": shared,
        b"Mlocked:": locked,
        b"Dirty:": dirty,
        b"Writeback:": writing,
    }
    assert spare_cache(meminfo) == cold
    assert spare_cache(meminfo | {b"Active(file):": 0, b"Inactive(file):": KEPT_CACHE}) == 0
