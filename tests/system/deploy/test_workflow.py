"""The GitHub Actions workflow, as far as it can be checked without GitHub."""

import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import click
import pytest

from caisson.cli import caisson
from caisson_lib.base.home import Home
from caisson_lib.settings import parse_settings
from tests.support.conda import conda_bin

WORKFLOW = (Path(__file__).parents[3] / ".github/workflows/kvm.yml").read_text()


def lint(text):
    programs = conda_bin("actionlint=1.7.12", "shellcheck=0.11")
    command = [programs / "actionlint", "-shellcheck", programs / "shellcheck", "-"]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.download
def test_actionlint_finds_no_fault():
    assert lint(WORKFLOW) == (0, "")
    assert '"prat" is not defined' in lint(WORKFLOW.replace("matrix.part", "matrix.prat"))[1]
    assert "SC2086" in lint(WORKFLOW.replace('"$RUNNER_TEMP/report"', "$RUNNER_TEMP/report"))[1]


def test_its_commands_and_settings_exist(tmp_path):
    calls = [call.split() for call in re.findall(r"bin/caisson ([^|\n]*)", WORKFLOW)]
    assert {name for name, *_ in calls} == {"doctor", "bench"}
    for name, *arguments in calls:
        caisson.get_command(click.Context(caisson), name).make_context(name, arguments)
    assert find_spec(re.search(r"python -m (\S+)", WORKFLOW)[1] + ".__main__")
    settings = re.search(r"echo '(.*)' \| sudo tee", WORKFLOW)[1]
    assert parse_settings(Home(tmp_path), settings, {}).vmm.driver == "firecracker"
