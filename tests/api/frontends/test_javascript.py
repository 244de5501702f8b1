"""The console's JavaScript is linted and type-checked, and its logic has unit tests.

The tools and their settings are in javascript/. They check a copy of the console, so that nothing
is added to what is served. To upgrade one, run `npm install --package-lock-only` there.
"""

import hashlib
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from caisson_api.frontends.console.files import STATIC
from tests.support.installation import CACHE

TOOLS = Path(__file__).with_name("javascript")
LOCK = TOOLS / "package-lock.json"
LINT = ["node_modules/.bin/biome", "lint", "--error-on-warnings", "--colors=off"]
TYPES = ["node_modules/.bin/tsc"]
# Each is a check, the file that it is given a fault in, the fault, and what it must then say.
FAULTS = {
    "lint": (LINT, "pages/files.mjs", "if (MOST_ROWS == 1) href();", "noDoubleEquals"),
    "types": (TYPES, "pages/files.mjs", "format.kibibytes(1);", "'kibibytes' does not exist"),
}


@pytest.fixture(scope="module")
def node_modules(needs_download):
    folder = CACHE / "console-tools" / hashlib.sha256(LOCK.read_bytes()).hexdigest()[:16]
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as work:
            project = shutil.copytree(TOOLS, Path(work, "project"))
            install = ["npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund"]
            subprocess.run(install, cwd=project, check=True)
            if not folder.exists():
                project.rename(folder)
    return folder / "node_modules"


@pytest.fixture
def console(tmp_path):
    """A copy, in which its libraries' declared types take the place of their minified code."""
    shutil.copytree(TOOLS, tmp_path, dirs_exist_ok=True)
    shutil.copytree(STATIC, tmp_path / "static", ignore=shutil.ignore_patterns("vendor"))
    (tmp_path / "vendor").rename(tmp_path / "static/vendor")
    return tmp_path


@pytest.fixture
def checkable(console, node_modules):
    (console / "node_modules").symlink_to(node_modules)
    return console


def complaints(argv, folder):
    """All that a check printed, if it failed."""
    done = subprocess.run(argv, cwd=folder, capture_output=True, text=True)
    return f"{done.stdout}{done.stderr}exit code {done.returncode}" if done.returncode else ""


def unit_tests(module):
    return ["node", "--test", f"logic/{module}.test.mjs"]


@pytest.mark.parametrize("check", [LINT, TYPES], ids=["lint", "types"])
def test_the_console_passes(checkable, check):
    if said := complaints(check, checkable):
        pytest.fail(said, pytrace=False)


@pytest.mark.parametrize("check", FAULTS)
def test_a_planted_fault_is_found(checkable, check):
    argv, name, fault, expected = FAULTS[check]
    with (checkable / "static" / name).open("a") as file:
        file.write(fault)
    assert expected in complaints(argv, checkable)


@pytest.mark.parametrize("module", sorted(path.stem for path in STATIC.glob("logic/*.mjs")))
def test_each_logic_module_passes_its_unit_tests(console, module):
    if said := complaints(unit_tests(module), console):
        pytest.fail(said, pytrace=False)


def test_a_planted_fault_fails_a_unit_test(console):
    path = console / "static/logic/format.mjs"
    path.write_text(path.read_text().replace("value /= 1024", "value /= 1000"))
    assert "ERR_ASSERTION" in complaints(unit_tests("format"), console)


def test_the_lock_file_names_no_registry_and_has_the_types_of_the_vendored_versions():
    packages = json.loads(LOCK.read_text())["packages"]
    assert not [name for name, package in packages.items() if "resolved" in package]
    vendored = (STATIC / "vendor/README.md").read_text()
    for name in ("preact", "@xterm/xterm", "@xterm/addon-fit"):
        assert packages[f"node_modules/{name}"]["integrity"] in vendored
