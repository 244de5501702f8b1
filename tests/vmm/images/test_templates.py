"""What the built images hold. They come from the shared cache, and are built if it lacks them."""

import hashlib
import os
import re
import subprocess

import pytest

from caisson_lib.settings import load_settings
from caisson_vmm.images import Images, catalogue
from caisson_vmm.images.agent import agent_sources
from tests.support.build_images import IN_USE
from tests.support.installation import CACHE
from tests.support.size import only_full

pytestmark = pytest.mark.vm


def images(cache=CACHE):
    return Images(cache, load_settings().vmm)


def debugfs(image, command):
    argv = ["debugfs", "-R", command, image.path]
    return subprocess.run(argv, capture_output=True, text=True, check=True).stdout


def names(image, folder):
    entries = (line.split("/")[5] for line in debugfs(image, f"ls -p {folder}").split())
    return set(entries) - {"", ".", ".."}


async def test_a_second_build_has_nothing_to_do():
    built = await images().build("base", print)
    said = []
    assert await images().build("base", said.append) == built == images().cached("base")
    assert not said
    assert built.kernel.path.read_bytes().startswith(b"\x7fELF")
    assert hashlib.sha256(built.initrd.path.read_bytes()).hexdigest() == built.initrd.digest


@pytest.mark.parametrize("template", IN_USE)
async def test_nothing_of_the_host_is_in_a_template(template, tmp_path):
    disk = (await images().build(template, print)).template
    debugfs(disk, f"rdump /etc /root /home {tmp_path}")
    etc = tmp_path / "etc"
    assert (etc / "hostname").read_text() == "sandbox\n"
    assert (etc / "resolv.conf").read_text() == ""
    assert not (etc / "machine-id").exists()
    assert not names(disk, "/usr/local/share/ca-certificates")
    debians = names(disk, "/usr/share/ca-certificates/mozilla")
    assert (etc / "ssl/certs/ca-certificates.crt").read_text().count("BEGIN CERT") == len(debians)
    assert not re.search("index|cert|proxy|links", (etc / "pip.conf").read_text())

    apt = "".join(path.read_text() for path in etc.glob("apt/*.d/*") if path.suffix != ".asc")
    assert set(re.findall(r"^[^#/\n]*\w+://([^/\s]+)", apt, re.M)) == {"deb.debian.org"}
    assert "proxy" not in apt.lower()
    files = [path for path in tmp_path.rglob("*") if not path.is_symlink() and path.is_file()]
    assert not [path for path in files if os.fsencode(CACHE) in path.read_bytes()]


@only_full
async def test_the_data_template_has_its_caches_ready():
    disk = (await images().build("data", print)).template
    for home in ("/root", "/home/user"):
        assert any(n.startswith("fontlist") for n in names(disk, f"{home}/.cache/matplotlib"))
    compiled = names(disk, "/usr/lib/python3/dist-packages/pandas/core/__pycache__")
    assert any(name.startswith("frame.") for name in compiled)


async def test_a_change_to_the_agent_rebuilds_its_disk_alone(tmp_path, monkeypatch):
    before = await images().build("base", print)
    for path in CACHE.glob("v1/*/*.recipe"):
        if path.parent.name != "agent":
            copy = tmp_path / path.relative_to(CACHE)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.symlink_to(path.resolve())
    changed = agent_sources() | {"caisson_guest/new.py": b"NEW = 1\n"}
    monkeypatch.setattr(catalogue, "agent_sources", lambda: changed)
    assert images(tmp_path).cached("base") is None
    said = []
    after = await images(tmp_path).build("base", said.append)
    assert said == ["Building the agent's disk"]
    assert after.template == before.template and after.agent.digest != before.agent.digest
    library = "/usr/lib/python3.13"
    assert "new.cpython-313.pyc" in names(after.agent, f"{library}/caisson_guest/__pycache__")
    assert "scheduler" not in names(after.agent, f"{library}/caisson_proto")
