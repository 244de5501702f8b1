"""A chain of saves, each of which names its parent's chunks."""

import random
from collections import Counter
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_proto.vmm.v1.storage_pb2 import Manifest, ServedFile, StoredFile, WorkingSet
from caisson_vmm.model.pages import PAGE, SEGMENT, SEGMENT_PAGES, pages_in, pages_marked, ranges_of
from caisson_vmm.snapshots.working_set import first_chunks, to_read_ahead
from caisson_vmm.store.delta import Delta, PageHashes, Patch
from caisson_vmm.store.pieces import MAX_PIECES, chunks_in, extents, overlaid, pieces_of
from tests.support.stored import KEY, local_store, read_back

SIZE = 3 * SEGMENT
page_sets = st.dictionaries(st.integers(0, 2), st.integers(1, (1 << 12) - 1))


def numbers(pages):
    return [n for start, end in ranges_of(pages) for n in range(start // PAGE, end // PAGE)]


def save(store, name, delta, defer_upload=False):
    with closing(store.writer()) as writer:
        manifest = Manifest(files={"f": writer.put_file(delta, KEY, defer_upload)})
        writer.add(name, manifest, KEY)
        writer.commit()
    return manifest.files["f"], writer.added_bytes


@given(st.lists(st.tuples(page_sets, page_sets), max_size=6))
def test_each_page_comes_from_its_place_in_the_last_chunk_that_has_it(saves):
    file, expected = StoredFile(), {}
    for number, (written, cleared) in enumerate(saves):
        name = bytes([number])
        file = overlaid(SIZE, file.segments, pieces_of(name, sorted(written.items())), cleared)
        expected = {page: at for page, at in expected.items() if page not in numbers(cleared)}
        expected |= {page: (name, place) for place, page in enumerate(numbers(written))}
    found = [
        (
            piece.index * SEGMENT_PAGES + offset // PAGE,
            (piece.digest, (at + offset - start) // PAGE),
        )
        for piece in file.segments
        for start, end, at in extents(piece)
        for offset in range(start, end, PAGE)
    ]
    assert sorted(found) == sorted(expected.items())


@given(st.lists(st.booleans(), max_size=1200), st.integers(0, 1100))
def test_marks_are_read_as_their_pages(marks, first):
    marked = [first + place for place, mark in enumerate(marks) if mark]
    assert numbers(pages_marked(bytes(marks), first)) == marked


@pytest.mark.parametrize("by_hashes", [False, True])
def test_a_long_chain_stays_right_and_small(tmp_path, by_hashes):
    store, rng, path = local_store(tmp_path), random.Random(1), tmp_path / "file"
    content, whole = bytearray(rng.randbytes(SIZE)), pages_in([(0, SIZE)])
    parent, hashes, changed = StoredFile(), PageHashes() if by_hashes else None, whole
    added = []
    for number in range(30):
        path.write_bytes(content)
        delta = Delta(SIZE, [Patch(path, whole if hashes else changed)], {}, parent, {}, hashes)
        parent, size = save(store, f"n{number}", delta, defer_upload=number % 2 == 1)
        added.append(size)
        store.delete(f"n{number - 1}")
        if number % 6 == 5:
            store.collect_garbage([])
            assert read_back(store, f"n{number}", tmp_path / "back") == content
        assert max(Counter(piece.index for piece in parent.segments).values()) <= MAX_PIECES
        assert sum(chunks_in(parent).values()) <= 2 * SIZE
        starts = [rng.randrange(SIZE // PAGE - 40) * PAGE for _ in range(3)]
        changed = pages_in((start, start + 40 * PAGE) for start in starts)
        for start in starts:
            content[start : start + 40 * PAGE] = rng.choice([bytes, rng.randbytes])(40 * PAGE)
    assert added[1] < 121 * PAGE < SIZE <= added[0]


def test_a_working_set_is_fetched_in_order_and_in_place_of_a_guess():
    whole, few = (1 << SEGMENT_PAGES) - 1, 1
    segments = [*pieces_of(b"whole", [(0, whole)]), *pieces_of(b"few", [(1, few)])]
    base = StoredFile(segments=pieces_of(b"base", [(1, whole ^ few)]))
    records = {
        "memory": ServedFile(content=StoredFile(segments=segments), base=base),
        "disk": ServedFile(content=StoredFile(segments=pieces_of(b"disk", [(7, few)]))),
    }
    assert [*first_chunks(records, WorkingSet())] == [b"few", b"base"]
    read = {"memory": {"segments": [0, 9]}, "disk": {"segments": [7]}, "gone": {"segments": [0]}}
    assert [*first_chunks(records, WorkingSet(files=read))] == [b"disk", b"whole"]


def test_only_what_needs_no_fetching_is_read_ahead():
    pieces = [*pieces_of(b"here", [(1, 1), (2, 1), (3, 1), (9, 1)]), *pieces_of(b"away", [(2, 2)])]
    memory = ServedFile(content=StoredFile(segments=pieces))
    assert to_read_ahead(memory, WorkingSet(), {b"here", b"away"}) == [range(1, 4), range(9, 10)]
    known = WorkingSet(files={"memory": {"segments": [4, 2, 3, 1]}})
    assert to_read_ahead(memory, known, {b"here"}) == [range(1, 2), range(3, 5)]
