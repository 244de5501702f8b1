"""What a registry sends, and what a user uploads, is parsed outside the vmm."""

import gzip
import io
import json
import os
import shutil
import ssl
import subprocess
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
import zstandard
from pydantic import BaseModel

from caisson_vmm.builds.confined import process
from caisson_vmm.builds.confined.parser import list_tar
from caisson_vmm.builds.oci.archive import OciArchive
from caisson_vmm.builds.oci.pulls import MAX_REGISTRIES
from caisson_vmm.builds.oci.reference import parse_reference
from caisson_vmm.model.errors import BuildError

CONTENT = os.urandom(3 << 20)
PACKED = [gzip.compress(CONTENT, 1), zstandard.compress(CONTENT), b"plain"]
UNPACKED = [CONTENT, CONTENT, b"plain"]


def forbid_parsers(patch):
    """In this process alone."""
    patch.setattr(ssl.SSLContext, "wrap_bio", None)
    patch.setattr(gzip, "GzipFile", None)
    patch.setattr(zstandard, "ZstdDecompressor", None)
    patch.setattr(tarfile, "TarFile", None)
    patch.setattr(BaseModel, "model_validate_json", None)


async def layers_of(worker, source):
    found = []
    for layer in (await source.image()).layers:
        async with source.open(layer) as file:
            found.append(b"".join([part async for part in worker.scratch.unpacked(file, "It")]))
    return found


def tar_of(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        for name, content in files.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return packed.getvalue()


async def test_a_pull_needs_no_parser_in_the_vmm_and_its_processes_have_no_privilege(worker):
    _, name = worker.push(*PACKED)
    async with worker.pulls() as pulls:
        with pytest.MonkeyPatch.context() as patch:
            forbid_parsers(patch)
            assert await layers_of(worker, pulls.registry(parse_reference(name))) == UNPACKED
        uids = set()
        for each in (pulls.parser, *pulls._processes.values()):
            pid = Path(f"/proc/self/fdinfo/{each._pidfd}").read_text().partition("Pid:")[2].split()
            lines = Path(f"/proc/{pid[0]}/status").read_text().splitlines()
            status = {line.split(":")[0]: line.split()[1:] for line in lines}
            assert status["CapPrm"] == status["CapBnd"] == ["0" * 16]
            assert (status["NoNewPrivs"], status["Seccomp"]) == (["1"], ["2"])
            assert os.listdir(f"/proc/{pid[0]}/root") == []
            uids.update(status["Uid"])
        assert len(uids - {"0"}) == len(uids) == 2


async def test_nor_does_an_archive(worker, tmp_path, monkeypatch):
    layers = {f"{number}/layer.tar": layer for number, layer in enumerate(PACKED)}
    saved = json.dumps([{"Config": "config", "Layers": [*layers]}]).encode()
    (tmp_path / "image").write_bytes(tar_of(layers | {"config": b"{}", "manifest.json": saved}))
    forbid_parsers(monkeypatch)
    async with worker.pulls() as pulls:
        with (tmp_path / "image").open("rb") as file:
            archive = OciArchive(file, await list_tar(file, worker.scratch.folder), pulls.parser)
            assert await layers_of(worker, archive) == UNPACKED
            os.truncate(file.name, 1 << 20)
            with pytest.raises(BuildError, match="not a whole tar archive"):
                await list_tar(file, worker.scratch.folder)


async def test_no_process_serves_two_hosts_and_their_number_is_bounded(worker):
    worker.vmm = {"registry_mirrors": {"r0.test": "mirror.test"}}
    async with worker.pulls() as pulls:
        for number in range(MAX_REGISTRIES):
            pulls.registry(parse_reference(f"r{number}.test/app"))
        endpoints = [e for each in pulls._repositories.values() for e in each._endpoints]
        assert len({each.process for each in endpoints}) == MAX_REGISTRIES + 1
        with pytest.raises(BuildError, match="Use fewer"):
            pulls.registry(parse_reference("another.test/app"))


async def test_a_fork_server_that_has_died_is_replaced(worker):
    image, name = worker.push(100)
    assert await worker.pull(name) == image.layers
    server, _ = process.SERVER._running
    server.kill()
    server.wait()
    assert await worker.pull(name) == image.layers


async def test_a_root_is_found_in_any_folder_of_ssl_cert_dir(worker, tmp_path, monkeypatch):
    (roots := tmp_path / "roots").mkdir()
    shutil.copy(worker.netgw.pop("upstream_ca"), roots / "own.pem")
    subprocess.run(["openssl", "rehash", roots], check=True)
    monkeypatch.setenv("SSL_CERT_DIR", f"/etc/ssl/certs:{roots}")
    image, name = worker.push(100)
    with closing(process.ForkServer(*process.SERVER._command)) as server:
        monkeypatch.setattr(process, "SERVER", server)
        assert await worker.pull(name) == image.layers
