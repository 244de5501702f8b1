"""Caisson as it is installed by someone who has no checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.installation import Installation
from tests.support.size import size

ROOT = Path(__file__).parents[3]
LOAD_THE_CLIENT = """
import importlib, pkgutil, caisson.cli
for module in pkgutil.walk_packages(caisson.__path__, "caisson."):
    if not module.name.startswith(("caisson.__main__", "caisson._mcp.")):
        importlib.import_module(module.name)
assert all(caisson.cli.caisson.get_command(None, name) for name in caisson.cli.COMMANDS)
"""

pytestmark = [pytest.mark.vm, pytest.mark.slow]


def run(*argv, **options):
    result = subprocess.run(
        argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The work tree as it is now, committed to a repository of its own."""
    copy = tmp_path_factory.mktemp("source")
    listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listing.split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    git = ("git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.com")
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "--message=Test")
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run("uv", "build", "--wheel", "--python", sys.executable, "--out-dir", folder, repository)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def stopped():
    with Installation({"scheduler": {"pool_size": 0}}, start=False) as installation:
        yield installation


def install(folder, requirement):
    run("uv", "venv", "--python", sys.executable, folder / "venv", cwd=folder)
    run("uv", "pip", "install", "--python", folder / "venv", requirement, cwd=folder)
    return folder / "venv/bin/caisson"


@pytest.mark.parametrize("source", size(usual=["wheel"], full=["wheel", "repository"]))
def test_the_first_run_starts_everything_and_prints_42(source, request, stopped, tmp_path):
    url = request.getfixturevalue(source).as_uri()
    caisson = install(tmp_path, f"caisson[server] @ {'git+' * (source == 'repository')}{url}")
    outside = {"cwd": tmp_path, "env": stopped.env | {"PYTHONPATH": ""}}
    assert run(caisson, "run", "--", "python3", "-c", "print(6*7)", **outside) == "42\n"
    assert Path(f"/proc/{stopped.pid('vmm')}/cmdline").read_text().startswith(str(tmp_path))
    stopped.connect()
    assert stopped.http.get("/openapi.json").is_success
    run(caisson, "down", **outside)
    assert not stopped.leftovers()


def test_the_plain_client_says_what_it_lacks(wheel, stopped, tmp_path):
    caisson = install(tmp_path, wheel)
    assert "doctor" in run(caisson, "--help")
    run(caisson.with_name("python"), "-c", LOAD_THE_CLIENT, cwd=tmp_path, env={})
    remote = {"CAISSON_URL": "http://127.0.0.1:1", "CAISSON_API_KEY": "key"}
    assert "E2B_API_URL" in run(caisson, "env", env={"CAISSON_HOME": str(tmp_path), **remote})
    for line in ("up", "down", "doctor", "serve api", "cluster migrate", "store copy", "run true"):
        refusal = subprocess.run([caisson, *line.split()], env=stopped.env, capture_output=True)
        assert refusal.returncode != 0
        assert b"`server` extra" in refusal.stderr
    refusal = subprocess.run([caisson, "bench"], env=stopped.env, capture_output=True)
    assert refusal.returncode != 0 and b"caisson[server]" in refusal.stderr
    refusal = subprocess.run([caisson, "mcp"], env=stopped.env, capture_output=True)
    assert refusal.returncode != 0 and b"`mcp` extra" in refusal.stderr
