import posixpath
from contextlib import suppress
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.base.errors import CaissonError
from caisson_scheduler.model.mounts import Mount, check_layout, mount_path
from caisson_scheduler.model.paging import MAX_PAGE_BYTES, Page


@given(st.lists(st.sampled_from(["", ".", "..", "data", "dev", "a b"])).map("/".join))
def test_a_mount_path_is_normal_and_outside_the_kernels_folders(text):
    with suppress(CaissonError):
        path = mount_path(f"/{text}")
        assert path == posixpath.normpath("/" + text.lstrip("/")) != "/"
        assert not f"{path}/".startswith("/dev/")


def test_mounts_may_share_a_prefix_but_not_a_folder():
    def mounts(*paths):
        return [Mount(path, path, "r", mount_path(path), False) for path in paths]

    check_layout(mounts("/data", "/data2", "/devices"))
    for paths in (("/data/a", "/data"), ("/data", "/data/")):
        with pytest.raises(CaissonError, match="overlap"):
            check_layout(mounts(*paths))


@given(st.lists(st.sampled_from([1, MAX_PAGE_BYTES // 2, MAX_PAGE_BYTES + 1])), st.integers(1, 4))
def test_pages_show_each_record_once_and_fit_a_message(sizes, page_size):
    records = [
        SimpleNamespace(position=len(sizes) - number, ByteSize=lambda size=size: size)
        for number, size in enumerate(sizes)
    ]
    seen, token = [], ""
    while True:
        page = Page.asked(page_size, token)
        found = [record for record in records if record.position < page.before][: page.limit]
        shown, token = page.cut([(record.position, record) for record in found])
        assert len(shown) <= 1 or sum(record.ByteSize() for record in shown) <= MAX_PAGE_BYTES
        seen += shown
        if not token:
            break
    assert seen == records
