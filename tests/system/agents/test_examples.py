"""Each program in examples/, run as its reader would run it."""

import re
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

from caisson import Sandbox
from tests.support.size import only_full

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[3] / "examples"

PROJECT = {
    "requirements.txt": "tinypip\n",
    "test_project.py": """
import unittest

class Project(unittest.TestCase):
    def test_the_dependency(self):
        import tinypip
""",
}
# The page is white unless its script gets a colour from a second host.
PAGE = b"""<!doctype html><body style="margin: 0"><h1 style="margin: 40px">Shop</h1>
<img src="https://rival.test/tracker"><script src="https://docs.test/paint.js"></script>"""
PAINT = b"document.body.style.background = 'rgb(12, 140, 200)'"


@pytest.fixture
def example(product, tmp_path):
    installation = product.installation

    def run(name, *arguments, code=0, env=None):
        found = {"CAISSON_URL": installation.url, "CAISSON_API_KEY": installation.api_key}
        result = subprocess.run(
            [sys.executable, EXAMPLES / name, *arguments],
            cwd=tmp_path,
            env=installation.env | found | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert result.returncode == code, result.stdout + result.stderr
        return result

    def live():
        return {box.id for box in Sandbox.list(client=product.client)}

    before = live()
    yield run
    assert live() <= before, "the example left a sandbox behind"


def size_and_first_pixel(png):
    """No filter of PNG's changes the first pixel, which has no neighbour above or before it."""
    offset, pixels = 8, b""
    while offset < len(png):
        length, kind = struct.unpack_from(">I4s", png, offset)
        pixels += png[offset + 8 : offset + 8 + length] * (kind == b"IDAT")
        offset += length + 12
    return struct.unpack_from(">II", png, 16), tuple(zlib.decompress(pixels)[1:4])


def test_every_example_is_indexed_and_tested():
    names = {path.name for path in EXAMPLES.glob("*.py")}
    assert set(re.findall(r"\]\((\w+\.py)\)", (EXAMPLES / "README.md").read_text())) == names
    assert set(re.findall(r'example\("(\w+\.py)"', Path(__file__).read_text())) == names


@only_full
def test_analyse_csv(example, tmp_path):
    output = example("analyse_csv.py").stdout
    rows = [line.split(",") for line in (EXAMPLES / "sales.csv").read_text().splitlines()]
    assert str(sum(int(row[2]) * int(row[3]) for row in rows if row[1] == "West")) in output
    (width, height), _ = size_and_first_pixel((tmp_path / "chart.png").read_bytes())
    assert width > height > 400


@only_full
def test_private_repo(example, product):
    server = product.internet.git
    server.publish("project", PROJECT)
    output = example("private_repo.py", "https://git.test/project").stdout
    assert "tinypip is installed" in output and re.search(r"Ran 1 test.*\n\nOK", output)
    assert "The token was used for POST git.test/project/git-upload-pack" in output
    assert re.search(r"GIT_TOKEN is \S+", output) and server.token not in output


@only_full
def test_try_fixes(example):
    output = example("try_fixes.py").stdout
    assert output.splitlines()[:5] == [
        "before: 2 pass",
        "sort first: 3 pass",
        "average the middle two: 5 pass",
        "take the mean: 2 pass",
        "kept 'average the middle two': 5 pass",
    ]
    assert "s[~n]" in output


@only_full
def test_compose_stack(example):
    assert example("compose_stack.py").stdout.splitlines() == [
        "at first: tea, rope",
        "in the fork: TEA",
        "in the original: tea, rope",
        "after a suspend: tea, rope",
    ]


def test_long_job(example, product):
    started = example("long_job.py", "start")
    assert "step 3:" in started.stderr and "step 20:" not in started.stderr
    state, *steps = example("long_job.py", "finish", started.stdout.strip()).stdout.splitlines()
    assert state == "The sandbox is suspended."
    assert steps == [f"step {n}: total {n * (n + 1) * (2 * n + 1) // 6}" for n in range(1, 21)]


def test_grpc_client(example, installation):
    address = installation.grpc_address
    assert example("grpc_client.py", address).stdout == "600000 play.txt\n"
    refused = example("grpc_client.py", address, env={"CAISSON_API_KEY": "wrong"}, code=1)
    assert refused.stderr.startswith("ERROR_REASON_")


@only_full
def test_screenshot(example, product, tmp_path):
    internet = product.internet
    internet.pages.publish("/front", PAGE, "text/html")
    internet.pages.publish("/paint.js", PAINT, "text/javascript")
    output = example("screenshot.py", "https://shop.test/front", "--allow", "docs.test").stdout
    picture = (tmp_path / "screenshot.png").read_bytes()
    assert size_and_first_pixel(picture) == ((1280, 800), (12, 140, 200))
    assert output.splitlines()[1:] == ["allowed: docs.test, shop.test", "denied: rival.test"]
    assert internet.ledger.marked("/paint.js") and not internet.ledger.marked("/tracker")
