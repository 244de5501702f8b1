"""The tutorial's blocks, run in one shell as they stand, print what the page shows."""

import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.testbed.product import product_on_small_internet

pytestmark = pytest.mark.vm

PAGE = Path(__file__).parents[3] / "docs/getting-started/tutorial.md"
PROGRAM = "tour.py"
RUN_PROGRAM = f".venv/bin/python {PROGRAM}"
END_OF_STEP = "--- end of step ---"
# The test is root already, and the real sudo would drop the variable that names its installation.
PRELUDE = 'sudo() { "$@"; }'
# What differs from one run to the next.
VARYING = {
    r"caisson_placeholder_[0-9a-f]{32}": "PLACEHOLDER",
    r"\b[a-z0-9]{20}\b": "ID",
    r"\d+  \d{4}-\d\d-\d\dT\S+": "SEQUENCE TIME",
    r"(?<=  )(\d+[smh])+(?= )": "AGE",
}


@dataclass
class Step:
    commands: str
    output: str = ""


def read_steps():
    """A `text` block is the output of the block before it. A block without one prints nothing."""
    page, steps = PAGE.read_text(), []
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```$", page, re.MULTILINE | re.DOTALL):
        match language:
            case "sh":
                steps.append(Step(block))
            case "python":
                assert f"`{RUN_PROGRAM}`" in page
                steps.append(Step(f"printf %s {shlex.quote(block)} > {PROGRAM}\n{RUN_PROGRAM}\n"))
            case "text":
                steps[-1].output = block
            case _:
                pytest.fail(f"nothing checks a block of {language!r}")
    return steps


def comparable(output):
    for pattern, name in VARYING.items():
        output = re.sub(pattern, name, output)
    return [line.split() for line in output.splitlines()]


def test_the_tutorial(tmp_path):
    steps = read_steps()
    script = f"{PRELUDE}\n" + "".join(f"{step.commands}echo {END_OF_STEP}\n" for step in steps)
    with product_on_small_internet() as product:
        installation, token = product.installation, product.internet.git.token
        # Otherwise the first command would also print this one's progress.
        product.cli("template", "prepare", "base")
        (tmp_path / ".venv").symlink_to(sys.prefix)
        (tmp_path / "token.txt").write_text(f"{token}\n")
        path = f"{Path(sys.executable).parent}:{installation.env['PATH']}"
        with installation.entered():
            printed = subprocess.run(
                ["bash", "-c", script],
                cwd=tmp_path,
                env=installation.env | {"PATH": path},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                check=True,
            ).stdout
        print(printed)
        outputs = printed.split(f"{END_OF_STEP}\n")[:-1]
        for step, output in zip(steps, outputs, strict=True):
            assert comparable(output) == comparable(step.output), step.commands
        assert token not in printed
        assert product.cli("ls", "--quiet").stdout == ""
        assert [each.name for each in tmp_path.iterdir()] == [".venv"]
