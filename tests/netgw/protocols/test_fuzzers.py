"""A brief, seeded run of each fuzzer, and all that longer runs have found."""

import importlib
import os
import subprocess
import sys

import httptools
import pytest

from tests.support.fuzz import TARGETS, git_pushes, http1, http1_requests, tls_hello
from tests.support.size import size


@pytest.mark.parametrize("name", TARGETS)
def test_the_seeds_are_accepted_and_what_was_found_stays_mended(name):
    target = importlib.import_module(f"tests.support.fuzz.{name}")
    assert [seed for seed in target.SEEDS if not target.check(seed)] == []
    for found in target.FOUND:
        target.check(found)


def test_the_other_parsers_really_read_what_they_are_given():
    request = http1_requests.SEEDS[2]
    for messages in (http1.by_h11(request), http1.by_llhttp(request, httptools.HttpRequestParser)):
        assert [(each.start, each.body) for each in messages] == [((b"PUT", b"/"), b"abc")]
    assert len(http1.by_h11(request * 2)) == 2
    assert tls_hello.names_by_openssl(tls_hello.SEEDS[1]) == ["a.test"]
    assert git_pushes.refs_by_git(git_pushes.SEEDS[1]) == [b"refs/heads/a", b"refs/heads/b/c"]
    assert git_pushes.refs_by_git(git_pushes.SEEDS[2]) == [b"refs/heads/a"]


@pytest.mark.parametrize("name", TARGETS)
def test_a_brief_run_finds_nothing(name, tmp_path):
    runs = size(usual=3000, full=100_000)
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.fuzz", name, "-seed=1", f"-runs={runs}"],
        env=os.environ | {"TESTS_FUZZ_FOLDER": str(tmp_path), "PYTHONHASHSEED": "0"},
        capture_output=True,
        text=True,
        errors="replace",
    )
    assert done.returncode == 0 and f"Done {runs}" in done.stderr, done.stdout + done.stderr[-3000:]
