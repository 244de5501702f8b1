import hashlib
import io
import os
import tarfile
import threading
import zlib
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from caisson_lib.base.errors import CaissonError
from caisson_lib.model.platforms import FIRECRACKER_VERSIONS
from caisson_lib.settings.vmm import VmmSettings
from caisson_vmm.images import Images
from caisson_vmm.images.firecracker import RELEASES, Release, fetch

PROGRAMS = {"firecracker": b"the VMM", "jailer": b"its jailer"}


def archive(programs):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for name, content in programs.items():
            member = tarfile.TarInfo(f"release-v9.9.9-x86_64/{name}-v9.9.9-x86_64")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def damaged_late():
    """Its first header can be read, and the fault is far into that member's content."""
    member, packer = tarfile.TarInfo("first"), zlib.compressobj(wbits=31)
    member.size = 1 << 20
    start = packer.compress(member.tobuf() + bytes(1 << 19)) + packer.flush(zlib.Z_FULL_FLUSH)
    return start + b"\xff" * 100


class Releases(BaseHTTPRequestHandler):
    """Like GitHub, it redirects to where the file is."""

    def do_GET(self):
        content = self.server.content
        self.send_response(302 if self.path == "/release" else 200 if content else 404)
        self.send_header("location", "/asset")
        self.end_headers()
        self.wfile.write(content if self.path == "/asset" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Releases) as server:
        digests = {name: hashlib.sha256(content).hexdigest() for name, content in PROGRAMS.items()}
        server.release = Release("9.9.9", f"http://127.0.0.1:{server.server_port}/release", digests)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


async def test_the_release_is_downloaded_once(server, tmp_path):
    server.content = archive(PROGRAMS)
    folder = await fetch(server.release, tmp_path, print)
    for name, content in PROGRAMS.items():
        assert (folder / name).read_bytes() == content and os.access(folder / name, os.X_OK)
    server.content = b""
    assert await fetch(server.release, tmp_path, print) == folder


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (archive(PROGRAMS | {"jailer": b"another"}), "no jailer with the pinned checksum"),
        (archive({"jailer": PROGRAMS["jailer"]}), "no firecracker with the pinned checksum"),
        (archive(PROGRAMS)[:40], "pinned checksum"),
        (archive(PROGRAMS)[:10] + b"\xff" * 100, "pinned checksum"),
        (damaged_late(), "pinned checksum"),
        (b"<html>Sign in to this network", "pinned checksum"),
        (b"", "status 404"),
    ],
    ids=[
        "altered",
        "incomplete",
        "cut short",
        "damaged",
        "damaged late",
        "not an archive",
        "absent",
    ],
)
async def test_nothing_else_is_installed(server, tmp_path, content, cause):
    server.content = content
    with pytest.raises(CaissonError, match=f"{cause}.*put its two programs in {tmp_path}"):
        await fetch(server.release, tmp_path, print)
    assert os.listdir(server.release.folder(tmp_path)) == ["lock"]


def test_a_configured_folder_must_hold_both_programs(tmp_path):
    images = Images(tmp_path / "cache", VmmSettings(firecracker_dir=tmp_path))
    (tmp_path / "firecracker").touch(0o755)
    with pytest.raises(CaissonError, match="no executable jailer"):
        images.configured_firecracker()
    (tmp_path / "jailer").touch(0o755)
    assert images.configured_firecracker() == tmp_path


def test_every_version_that_workers_are_taken_to_have_is_pinned():
    assert tuple(RELEASES) == FIRECRACKER_VERSIONS and "1.12.1" in RELEASES
