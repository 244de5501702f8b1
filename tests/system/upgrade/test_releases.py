import subprocess

import pytest

from tests.system.upgrade.releases import RELEASES, source_archive


def test_a_clone_without_the_release_is_told_how_to_fetch_it(tmp_path):
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    with pytest.raises(AssertionError, match="git fetch --unshallow"):
        source_archive(RELEASES["0.1.0"], tmp_path)
