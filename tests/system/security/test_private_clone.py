"""A private repository is cloned with a token that the guest never holds."""

import base64
import json
import mmap
import os
import subprocess

import pytest

from caisson_bench.harness.process_tree import family
from caisson_vmm.host import served
from tests.support.memory import in_memory
from tests.support.testbed import git

RUN = ("run", "--allow", "git.test", "--secret", "TOKEN")
CLONE = ("git", "clone", "https://x:$TOKEN@git.test/repo")


@pytest.fixture(scope="module", autouse=True)
def token(product):
    value = product.internet.git.token
    product.cli("secret", "set", "TOKEN", "--host", "git.test", input=f"{value}\n")
    yield value
    product.client.secrets.delete("TOKEN")


def in_file(path, needles):
    """Those that are in the parts of a sparse file that were ever written."""
    found, end = set(), 0
    with path.open("rb", 0) as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        while end < len(data):
            try:
                start = file.seek(end, os.SEEK_DATA)
            except OSError:
                break
            end = file.seek(start, os.SEEK_HOLE)
            found |= {needle for needle in needles if data.find(needle, start, end) >= 0}
    return found


def test_the_one_line_clone(product):
    result = product.cli(*RUN, "--", *CLONE)
    assert "Cloning into 'repo'" in result.stderr


def test_without_the_grant_the_server_refuses(product):
    result = product.cli("run", "--allow", "git.test", "--", *CLONE, check=False)
    assert result.returncode == 128
    assert "Authentication failed" in result.stderr


def test_the_value_is_nowhere_in_the_guest(product, token):
    installation = product.installation
    script = f'{" ".join(CLONE)} && cat repo/README && sync && echo "$TOKEN" && read -r'
    with subprocess.Popen(
        installation.argv(*RUN, "--", "bash", "-c", script),
        env=installation.env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as run:
        assert run.stdout.readline().decode() == git.README
        placeholder = run.stdout.readline().strip()
        (box,) = json.loads(product.cli("ls", "--json").stdout)
        machine = installation.home.state("vmm") / "machines" / box["id"]
        forms = {token.encode(), base64.b64encode(f"x:{token}".encode())}
        needles = forms | {placeholder}
        # Finding the placeholder shows that the search sees where the value would be.
        assert in_memory(int((machine / "pid").read_text()), needles) == {placeholder}
        assert in_file(served.backing(machine / "disk"), needles) == {placeholder}
        proxies = family(installation.pid("netgw"))[2:]
        assert any(token.encode() in in_memory(proxy, needles) for proxy in proxies)
        run.communicate(b"\n")
    assert run.returncode == 0


def test_the_value_is_in_no_file_of_the_installation(product, token):
    """That takes in the logs, and the database with its write-ahead log."""
    home = product.installation.home

    def files_holding(text):
        search = ["grep", "-rlF", "--devices=skip", "--exclude-dir=vmm", "--exclude-dir=namespaces"]
        found = subprocess.run(
            [*search, "-f", "-", home.path, home.runtime], input=text.encode(), capture_output=True
        )
        return found.stdout.decode()

    assert "postgres/" in files_holding("git.test")
    assert files_holding(token) == ""
