"""Builds that fail or are killed, and the empty disks that sandboxes write to."""

import asyncio
import os
import re
import subprocess
import sys
import threading
from contextlib import suppress
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.settings.vmm import VmmSettings
from caisson_vmm.host.sparse import data_ranges
from caisson_vmm.images import Images
from caisson_vmm.images.cache import Cache, Recipe
from caisson_vmm.images.debian import SUITE
from caisson_vmm.images.disks import format_disk
from caisson_vmm.images.programs import run
from tests.support.installation import wait_for

pytestmark = pytest.mark.root

# Mounts something, starts a daemon, and never ends.
STUCK = "mkdir point; mount -t tmpfs x point; setsid sleep 999 & echo mounted; sleep 999"
BUILDER = f"""
import asyncio, pathlib, sys
from caisson_vmm.images.cache import Cache, Recipe
from caisson_vmm.images.programs import run

make = lambda work, progress: run("sh", "-ec", {STUCK!r}, cwd=work, on_line=progress)
asyncio.run(Cache(pathlib.Path(sys.argv[1])).obtain(Recipe("thing", "it", [], make), print))
"""


def mounters(folder):
    """The processes that see a mount under the folder."""
    pids = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if f" {folder}/" in (process / "mountinfo").read_text():
                pids.append(int(process.name))
    return pids


async def test_a_killed_build_leaves_no_process_or_mount_and_the_next_cleans_up(tmp_path):
    argv = [sys.executable, "-uc", BUILDER, tmp_path]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as builder:
        try:
            assert "mounted\n" in builder.stdout
            assert mounters(tmp_path) and os.getpid() not in mounters(tmp_path)
        finally:
            builder.kill()
    wait_for(lambda: not mounters(tmp_path), "the build's processes to end", 60)

    async def make(work, _):
        (work / "result").touch()
        return work / "result"

    cache = Cache(tmp_path)
    assert list(cache.root.glob("thing/work-*"))
    await cache.obtain(Recipe("thing", "it", [], make), print)
    assert not list(cache.root.glob("thing/work-*"))


async def test_a_cancelled_program_ends_with_all_that_it_started(tmp_path):
    mounted = asyncio.Event()
    task = asyncio.create_task(
        run("sh", "-ec", STUCK, cwd=tmp_path, on_line=lambda _: mounted.set())
    )
    await mounted.wait()
    assert mounters(tmp_path)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    wait_for(lambda: not mounters(tmp_path), "the program's processes to end", 60)


async def test_a_program_gets_none_of_our_environment_and_its_failure_is_quoted(monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", "private")
    with pytest.raises(CaissonError, match=r"sh ended with status 3:\nindex: none$"):
        await run("sh", "-c", "echo index: ${PIP_INDEX_URL-none} >&2; exit 3")


async def test_an_unsigned_mirror_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for suite in (SUITE, f"{SUITE}-security"):
        (tmp_path / "dists" / suite).mkdir(parents=True)
        (tmp_path / "dists" / suite / "Release").write_text(f"Codename: {suite}\n")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as web:
        threading.Thread(target=web.serve_forever, args=[0.01]).start()
        mirror = f"http://127.0.0.1:{web.server_port}"
        settings = VmmSettings(debian_mirror=mirror, debian_security_mirror=mirror)
        try:
            with pytest.raises(CaissonError, match=r"(?s)debian_mirror.*is not signed") as failure:
                await Images(tmp_path / "cache", settings).build("base", print)
        finally:
            web.shutdown()
    assert failure.value.reason == Reason.TEMPLATE_BUILD_FAILED


@pytest.mark.parametrize("size_mib", [64, 4096, 262144])
async def test_an_empty_disk_is_sound_sparse_and_fully_initialised(tmp_path, size_mib):
    disk = tmp_path / "disk"
    await format_disk(disk, size_mib)
    assert disk.stat().st_size == size_mib << 20
    with disk.open("rb") as file:
        ranges = list(data_ranges(file.fileno()))
    assert len(ranges) < 20 and sum(end - start for start, end in ranges) < 1 << 20
    subprocess.run(["e2fsck", "-fn", disk], check=True)
    described = subprocess.run(["dumpe2fs", disk], capture_output=True, text=True).stdout
    groups = re.findall(r"^Group \d+:.*", described, re.M)
    assert groups and all("ITABLE_ZEROED" in group for group in groups)
    assert "has_journal" in described
