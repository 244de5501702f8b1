"""Which tests exist, by pytest's own collection, and which files nothing would run."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import emulated_host, systemd_host

_HAS_TESTS = re.compile(r"^(?:async def test|def test|class Test|from \S+\.test_\w+ import)", re.M)


def pytest_addoption(parser):
    parser.addoption("--inventory", type=Path)


def pytest_collection_finish(session):
    from tests.support.needs import needs_of  # Not before pytest has loaded it as a plugin.

    found = [(item.nodeid.partition("::")[0], sorted(needs_of(item))) for item in session.items]
    session.config.getoption("inventory").write_text(json.dumps(found))


def collect(paths):
    """The file and the needs of each test. It ends the run if one cannot be imported."""
    with tempfile.NamedTemporaryFile() as file:
        options = ["--collect-only", "-qq", "-p", __name__, f"--inventory={file.name}"]
        done = subprocess.run(
            [sys.executable, "-m", "pytest", *options, *paths], capture_output=True, text=True
        )
        if done.returncode not in (0, 5):  # 5 says that there are none.
            raise SystemExit(done.stdout + done.stderr)
        return [(Path(path), set(needs)) for path, needs in json.load(file)]


def left_out(folders, collected):
    """Files with tests that neither pytest nor one of the emulated hosts would run."""
    run = {*collected, *map(Path, (*emulated_host.FILES, *systemd_host.FILES))}
    files = {file for folder in folders for file in folder.rglob("*.py")}
    return sorted(file for file in files - run if _HAS_TESTS.search(file.read_text()))
