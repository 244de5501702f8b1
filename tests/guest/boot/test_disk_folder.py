"""The copy of what a template has in the disk folder, by the real cp."""

import os
import stat
import subprocess
import sys

import pytest

from caisson_guest.boot.disk_folder import prepare

pytestmark = pytest.mark.root

OPAQUE = "trusted.overlay.opaque"


@pytest.fixture
def source(tmp_path):
    (folder := tmp_path / "template/layer").mkdir(parents=True)
    os.setxattr(folder, OPAQUE, b"y")
    os.mknod(folder / "whiteout", stat.S_IFCHR, 0)
    with (folder / "sparse").open("wb") as file:
        file.seek(1 << 30)
        file.write(b"end")
    os.chown(folder / "sparse", 999, 998)
    (folder / "sparse").chmod(0o4750)
    (folder / "linked").hardlink_to(folder / "sparse")
    return folder.parent


def test_a_new_folder_starts_as_the_templates(source, tmp_path):
    (tmp_path / "folder.partial/of-a-boot-that-died").mkdir(parents=True)
    assert prepare(str(tmp_path / "folder"), str(source))
    assert os.listdir(tmp_path / "folder") == ["layer"]
    assert stat.S_IMODE((tmp_path / "folder").stat().st_mode) == 0o1777
    layer = tmp_path / "folder/layer"
    assert os.getxattr(layer, OPAQUE) == b"y"
    assert (layer / "whiteout").is_char_device()
    sparse = (layer / "sparse").stat()
    assert (sparse.st_uid, sparse.st_gid, stat.S_IMODE(sparse.st_mode)) == (999, 998, 0o4750)
    assert sparse.st_size > 1 << 30 and sparse.st_blocks < 100
    assert (layer / "linked").samefile(layer / "sparse")


def test_a_folder_that_was_emptied_stays_empty(source, tmp_path):
    (tmp_path / "folder").mkdir()
    assert prepare(str(tmp_path / "folder"), str(source))
    assert not os.listdir(tmp_path / "folder")


def test_a_link_in_the_template_is_not_followed(source, tmp_path):
    (tmp_path / "link").symlink_to(source)
    assert prepare(str(tmp_path / "folder"), str(tmp_path / "link"))
    assert not os.listdir(tmp_path / "folder")


def test_half_a_copy_never_becomes_the_folder(source, tmp_path):
    (source / "large").write_bytes(os.urandom(1 << 20))
    (disk := tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=64k none "$0"; "$1" -c "$2" "$0/folder" "$3"; ls "$0"'
    call = f"import sys, {prepare.__module__} as m; m.prepare(*sys.argv[1:])"
    argv = ["unshare", "--mount", "sh", "-c", script, disk, sys.executable, call, source]
    result = subprocess.run(argv, capture_output=True, text=True, check=True)
    assert "No space left on device. Use a larger disk" in result.stderr
    assert result.stdout.split() == ["folder.partial"]
