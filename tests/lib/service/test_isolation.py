"""Which of the host's files an isolated service gets, and how its copies follow them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from caisson_lib.base.home import Home
from caisson_lib.service.isolation.helper import Copies
from caisson_lib.service.isolation.needs import needs_of
from caisson_lib.settings import Settings


def test_the_databases_files_go_to_those_that_use_it():
    url = "postgresql://me@db,%2Frun%2Fpg:6432/it?sslrootcert=/keys/ca.pem&sslcrldir=/keys/crls"
    settings = Settings(home=Home(Path("/data")), database_url=url)
    environment = {"HOME": "/root", "PGSSLCERT": "/keys/me.pem"}
    wanted = {*map(Path, ("/keys/ca.pem", "/keys/me.pem", "/root/.pgpass"))}
    wanted.add(Path("/root/.postgresql/postgresql.key"))
    vault, api = (needs_of(name, settings, environment) for name in ("vault", "api"))
    assert wanted <= {*vault.files}
    assert Path("/keys/crls") in vault.folders
    assert (vault.sockets, vault.private_database) == (["/run/pg/.s.PGSQL.6432"], False)
    assert not (wanted & {*api.files} or api.folders or api.sockets or api.private_database)


def test_a_copy_follows_its_original(tmp_path):
    original, copy = tmp_path / "original", tmp_path / "copy"
    copies = Copies(os.getuid(), {copy: original}, {})
    for content in (None, "one", "two", None, "three"):
        original.write_text(content) if content else original.unlink(missing_ok=True)
        copies.refresh()
        assert (copy.read_text() if copy.exists() else None) == content


def test_of_a_folder_only_what_openssl_looks_up_is_copied(tmp_path):
    original, copy = tmp_path / "original", tmp_path / "copy"
    original.mkdir()
    copy.mkdir()
    for name in ("0123abcd.0", "0123abcd.r1", "site.key"):
        (original / name).touch()
    Copies(os.getuid(), {}, {copy: original}).refresh()
    assert sorted(os.listdir(copy)) == ["0123abcd.0", "0123abcd.r1"]


ENTER = """
import errno, os, pathlib, sys, pyseccomp
from caisson_lib.service.isolation import user, view
rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
rules.add_rule(pyseccomp.ERRNO(errno.EINVAL), "pivot_root")
rules.load()
os.umask(0o022)
view.View(pathlib.Path(sys.argv[1])).enter(pathlib.Path("/data"))
user.become(1_880_000_000, False)
print(*sorted(os.listdir("/..")), user.libc.unshare(0x10000000))
"""


@pytest.mark.root
def test_a_host_whose_root_cannot_be_left_still_gives_a_view(tmp_path):
    """The filter answers as the kernel does where the root is an initramfs."""
    done = subprocess.run([sys.executable, "-c", ENTER, tmp_path], capture_output=True, text=True)
    assert done.stdout.split() == ["data", "dev", "proc", "-1"], done.stderr
