from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from caisson_vmm.model.pages import PAGE, SEGMENT, pages_in, spans
from caisson_vmm.store.pieces import bits_of, pieces_of

offsets = st.integers(0, 3 * SEGMENT)
ranges = st.lists(st.tuples(offsets, offsets).filter(lambda r: r[0] < r[1]), max_size=8)


@given(ranges)
def test_spans_cover_exactly_the_touched_pages_in_the_fewest_runs(ranges):
    touched = {
        page for start, end in ranges for page in range(start // PAGE, (end - 1) // PAGE + 1)
    }
    covered = []
    for index, bits in sorted(pages_in(ranges).items()):
        runs = list(spans(bits))
        assert all(before[1] < after[0] for before, after in pairwise(runs))
        covered += [(index * SEGMENT + at) // PAGE for a, b in runs for at in range(a, b, PAGE)]
    assert covered == sorted(touched)


@given(st.integers(0, 2**512 - 1))
def test_a_segment_keeps_its_pages(bits):
    assert bits_of(*pieces_of(b"", [(7, bits)])) == bits
