"""Each program in examples/, run as its reader would run it."""

import hashlib
import json
import random
import re
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import boto3
import pytest
from botocore.config import Config

from caisson import Sandbox
from tests.support.conda import conda_bin
from tests.support.seaweedfs import BUCKET, PACKAGE
from tests.support.size import only_full
from tests.support.testbed.s3 import HOST, s3_host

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


@pytest.fixture(scope="module")
def rclone(needs_download):
    """Of module scope, so that both are fetched before the test loses its way out."""
    conda_bin(PACKAGE)
    return conda_bin("rclone=1.73.3") / "rclone"


@only_full
def test_mount_bucket(rclone, example, product):
    objects = {"small.txt": b"hello", "a b+c.bin": random.Random(0).randbytes(3 << 20)}
    with s3_host(product.internet) as server:
        key_id, key = server.env.values()
        s3 = boto3.client(
            "s3",
            endpoint_url=server.endpoint,
            region_name="us-east-1",
            aws_access_key_id=key_id,
            aws_secret_access_key=key,
            config=Config(proxies={}),
        )
        with product.internet.hosts.entered():
            for name, data in objects.items():
                s3.put_object(Bucket=BUCKET, Key=f"data/{name}", Body=data)
        binding = ("--kind", "aws", "--host", HOST, "--path", f"/{BUCKET}")
        product.cli("secret", "set", "AWS", *binding, input=json.dumps(server.env))
        place = f"https://{HOST}", f"{BUCKET}/data"
        output = example("mount_bucket.py", *place, "--rclone", rclone).stdout
        with product.internet.hosts.entered():
            written = s3.get_object(Bucket=BUCKET, Key="data/SHA256SUMS")["Body"].read().decode()
    wanted = {f"{hashlib.sha256(data).hexdigest()}  ./{name}" for name, data in objects.items()}
    assert set(written.splitlines()) == wanted and written in output
    assert "key is caisson_placeholder_" in output and key not in output
    assert re.search(r"The gateway signed \d+ GET.* \d+ PUT", output)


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
