"""No test can be left out of a run, or use a part that it does not declare."""

from pathlib import Path

import pytest

from tests.support.installation import Installation
from tests.support.postgres import Postgres
from tests.support.runner.inventory import left_out
from tests.support.runner.plan import Part, next_part, plan

TESTS = [
    (Path("tests/new/test_plain.py"), set()),
    (Path("tests/new/db/test_sql.py"), {"postgres"}),
    (Path("tests/new/test_network.py"), {"postgres", "root"}),
    (Path("tests/system/new/test_whole.py"), {"vm", "postgres", "root", "download"}),
]


def files_run(**size):
    parts = plan(TESTS, [Path("tests")], **{"quick": False, "full": False} | size)
    return sorted(word for part in parts for word in part.argv if isinstance(word, Path))


def test_new_suites_are_found_and_each_file_runs_once():
    assert files_run() == sorted(file for file, _ in TESTS)


def test_quick_runs_what_needs_nothing_or_only_postgres():
    assert files_run(quick=True) == sorted(file for file, _ in TESTS[:2])


def test_a_file_whose_tests_nothing_would_run_is_found(tmp_path):
    for name in ("test_found.py", "misnamed.py"):
        (tmp_path / name).write_text("async def test_it(): ...\n")
    (tmp_path / "helper.py").write_text("def help(): ...\n")
    assert left_out([tmp_path], {tmp_path / "test_found.py"}) == [tmp_path / "misnamed.py"]


def test_vms_wait_for_the_images_and_a_crowd_runs_beside_no_other_vms():
    images, plain, some = Part("images", []), Part("plain", []), Part("some", [], vms=True)
    crowd = Part("crowd", [], vms=True, crowded=True)
    assert next_part([some, crowd, plain], [images]) is plain
    assert next_part([plain], [images, plain]) is None
    assert next_part([crowd], [some]) is None and next_part([some], [crowd]) is None
    assert next_part([crowd], [plain]) is crowd


def test_the_two_emulated_hosts_take_turns():
    paths = [Path("tests/system/firecracker"), Path("tests/system/systemd")]
    first, second = plan([], paths, quick=False, full=False)[-2:]
    assert next_part([second], [first]) is None and next_part([second], []) is second


@pytest.mark.parametrize(("part", "need"), [(Postgres, "postgres"), (Installation, "vm")])
def test_a_part_fails_a_test_that_lacks_its_marker(part, need):
    with pytest.raises(pytest.fail.Exception, match=f"pytest.mark.{need}"):
        part()
