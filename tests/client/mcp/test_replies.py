"""What a model is shown of a guest's output, files and images."""

import base64
import re
import struct
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson._mcp import images, replies
from caisson._mcp.excerpt import Excerpt, plain, shares
from caisson._mcp.page import Page
from caisson.records.code import Display, Execution

GAP = re.compile(r"\n\[\.\.\. (\d+) characters in \d+ lines left out \.\.\.\]\n")
PIECES = st.lists(st.text("ab é\n", max_size=40), max_size=12)


def png(width, height, padding=0):
    header = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", width, height)
    return header + bytes(padding) + b"\0\0\0\0IEND\xaeB`\x82"


def jpeg(width, height):
    frame = b"\xff\xc0" + struct.pack(">HBHH", 7, 8, height, width)
    return b"\xff\xd8\xff\xe0\0\x04ab" + frame + b"\xff\xd9"


@given(PIECES, st.integers(6, 80))
def test_an_excerpt_is_the_start_and_the_end_and_counts_the_rest(pieces, room):
    excerpt, whole = Excerpt(80), "".join(pieces)
    for piece in pieces:
        excerpt.add(piece)
    text = excerpt.text(room)
    assert text == Excerpt(80, whole).text(room)
    if len(whole) <= room:
        assert text == whole
        return
    head, missing, tail = GAP.split(text)
    assert whole.startswith(head) and whole.endswith(tail)
    assert room // 3 <= len(head) + len(tail) + 1 and len(head) + len(tail) <= room
    # The note's own line break may stand for the one that ended the start.
    assert len(whole) - len(head) - len(tail) - int(missing) in (0, 1)


@given(st.text("a[]0;m\x1b\x07\x00\x9b\r\n\t"))
def test_no_control_character_is_left(output):
    assert not re.search(r"[^ -~\n\t]", plain(output))
    assert plain(output).count("\n") == output.count("\n")


def test_a_redrawn_line_keeps_its_last_state():
    assert plain("\x1b]0;title\x07\x1b[1mok\x1b[0m\r\n1%\r50%\r100%\r\n") == "ok\n100%\n"


@given(st.integers(0, 300), st.lists(st.integers(0, 200), max_size=4))
def test_shares_waste_no_room_and_starve_no_part(room, sizes):
    given = shares(room, sizes)
    assert sum(given) == min(room, sum(sizes))
    for share, size in zip(given, sizes, strict=True):
        assert min(size, room // len(sizes)) <= share <= size


def page_of(data, first_line, limit, step):
    page = Page(first_line, limit)
    for start in range(0, len(data), step):
        page.add(data[start : start + step])
    return page.text()


@given(st.lists(st.text("aé€ ", max_size=9), min_size=1), st.integers(10, 40), st.integers(1, 30))
def test_pages_add_up_to_the_file(lines, limit, step):
    whole = "\n".join(lines) + "\n"
    text = page_of(whole.encode(), 1, limit, step)
    while more := re.search(r"\[There is more\. Go on with first_line=(\d+)\.\]$", text):
        text = text[: more.start()] + page_of(whole.encode(), int(more[1]), limit, step)
    assert text == whole


def test_a_page_says_when_a_line_is_cut_or_missing():
    assert page_of(b"a\n" + b"b" * 99, 2, 4, 7) == (
        "bbbb\n[Line 2 is cut here. The next is first_line=3.]"
    )
    assert page_of(b"a\n", 5, 4, 7) == "[The file has no line 5.]"


@pytest.mark.parametrize(("make", "kind"), [(png, "image/png"), (jpeg, "image/jpeg")])
def test_a_image_must_be_whole_and_of_a_usable_size(make, kind):
    assert images.media_type(make(1, images.MAX_SIDE)) == kind
    for data in (make(0, 1), make(1, images.MAX_SIDE + 1), make(1, 1)[:-1]):
        with pytest.raises(ValueError, match=r"pixels|whole"):
            images.media_type(data)


def test_a_image_has_a_limit_in_bytes():
    with pytest.raises(ValueError, match="MiB"):
        images.media_type(png(1, 1, images.MAX_BYTES))


@given(st.sampled_from([png(9, 9), jpeg(9, 9)]), st.integers(0, 30), st.binary(max_size=12))
def test_a_damaged_image_raises_only_value_errors(data, offset, junk):
    with suppress(ValueError):
        kind = images.media_type(data[:offset] + junk + data[offset + 4 :])
        assert kind in ("image/png", "image/jpeg")


def test_a_cell_shows_only_good_images_and_only_so_many():
    good = base64.b64encode(png(9, 9)).decode()
    shown = ["é", "AAAA", *[good] * (replies.MAX_IMAGES + 1)]
    results = [Display(data={"image/png": each}, main=False) for each in shown]
    cell = Execution(
        stdout="", stderr="", results=results, error=None, execution_count=1, truncated=False
    )
    text, *images = replies.of_cell(cell, Excerpt(999), Excerpt(999), 999).content
    assert [image.data for image in images] == [good] * replies.MAX_IMAGES
    assert text.text.count("An image was left out") == 3
