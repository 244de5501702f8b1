import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_vmm.model.disk_policy import DiskUse, Watermarks, may_resume, must_pause

MIB = 1 << 20
WATERMARKS = Watermarks(512 * MIB)

sizes = st.integers(0, 999).map(lambda mib: mib * MIB)
uses = st.dictionaries(st.text("abc", min_size=1), st.builds(DiskUse, sizes, sizes))


@given(sizes, uses)
def test_only_writers_are_paused_until_the_disk_is_all_but_full(free, uses):
    paused = must_pause(free, WATERMARKS, uses)
    if free < 64 * MIB:
        assert paused == set(uses)
    else:
        assert all(free < WATERMARKS.reserve and uses[name].growth >= 8 * MIB for name in paused)


@given(sizes, uses)
def test_with_some_room_all_go_on_that_need_not_pause(free, uses):
    cleared = may_resume(free, WATERMARKS, uses)
    assert not cleared & must_pause(free, WATERMARKS, uses)
    idle = {name for name, use in uses.items() if use.growth < 8 * MIB}
    assert cleared >= idle if free >= 128 * MIB else not cleared


@pytest.mark.parametrize(("hogs_growth", "paused"), [(0, set()), (10, {"hog"})])
def test_a_modest_writer_beside_a_hog_goes_on(hogs_growth, paused):
    uses = {"hog": DiskUse(220 * MIB, hogs_growth * MIB), "modest": DiskUse(130 * MIB, 130 * MIB)}
    assert must_pause(370 * MIB, WATERMARKS, uses) == paused


@given(st.lists(st.tuples(sizes, st.integers(1, 10)), min_size=1, max_size=5))
def test_writers_are_paused_before_idle_sandboxes_must_be_however_slow(writers):
    free = 511 * MIB
    uses = {number: DiskUse(held, 0) for number, (held, _) in enumerate(writers)}
    running = set(uses)
    while running:
        for number in running:
            step = writers[number][1] * MIB
            uses[number] = DiskUse(uses[number].held + step, uses[number].growth + step)
            free -= step
        assert free >= WATERMARKS.floor
        running -= must_pause(free, WATERMARKS, uses)
