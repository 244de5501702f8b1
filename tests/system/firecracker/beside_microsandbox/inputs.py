"""What microsandbox needs in a machine with no network: its own files, and an image."""

import hashlib
import json
import subprocess
import tarfile
import tempfile
import zipfile
from pathlib import Path

from tests.support.emulated_host.binaries import pinned_wheel

RELEASE = "microsandbox==0.7.11"
_DIGEST = "65f1e4bbf8d721c9f7f557329fb6c8cf41f554c1c6942eac8b941198fa283fe0"


def unpack_microsandbox(cache, folder):
    with zipfile.ZipFile(pinned_wheel(cache, RELEASE, _DIGEST)) as wheel:
        wheel.extractall(folder)
    (folder / "microsandbox/_bundled/bin/msb").chmod(0o755)


def write_image(template, path):
    """Writes the files of a template as `docker save` would, in one layer."""
    with tempfile.TemporaryDirectory(dir=path.parent) as name:
        root, layer = Path(name, "root"), Path(name, "layer.tar")
        root.mkdir()
        dump = ["debugfs", "-R", "rdump / .", template]
        subprocess.run(dump, cwd=root, check=True, capture_output=True)
        subprocess.run(["tar", "--numeric-owner", "-cf", layer, "-C", root, "."], check=True)
        with layer.open("rb") as content:
            digest = hashlib.file_digest(content, "sha256").hexdigest()
        documents = {
            "config.json": {
                "architecture": "amd64",
                "os": "linux",
                "config": {"Env": ["PATH=/usr/sbin:/usr/bin"]},
                "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
            },
            "manifest.json": [{"Config": "config.json", "RepoTags": [], "Layers": [layer.name]}],
        }
        with tarfile.open(path, "w") as archive:
            for file, document in documents.items():
                Path(name, file).write_text(json.dumps(document))
                archive.add(Path(name, file), file)
            archive.add(layer, layer.name)
