"""Templates, and the image on the new disk, as images of one layer.

To pack, hash and unpack a whole disk would take longer than most builds. So the layer holds only
the disk's digest, which keeps BuildKit's cache right, and the disk is mounted over it.
"""

import hashlib
import io
import json
import tarfile
import threading
from contextlib import suppress

from . import TEMPLATE, StepError, host, overlay
from .dockerd import Dockerd

_TYPE = "application/vnd.oci.image"


class TemplateImages:
    def __init__(self, dockerd: Dockerd) -> None:
        self._dockerd = dockerd
        self._lock = threading.Lock()
        self._blobs: dict[str, bytes] = {}
        self._manifests: dict[str, str] = {}
        self._mounts: list[str] = []

    def close(self) -> None:
        for folder in self._mounts:
            with suppress(StepError):
                overlay.unbind(folder)

    def has(self, digest: str) -> bool:
        return digest in self._blobs

    def manifest(self, version: str) -> tuple[str, bytes]:
        """By its digest or by the template's name."""
        with self._lock:
            if ":" not in version and version not in self._manifests:
                self._manifests[version] = self._make(version)
        digest = self._manifests.get(version, version)
        return digest, self.blob(digest)

    def blob(self, digest: str) -> bytes:
        if digest not in self._blobs:
            raise StepError("A template has no digest. Write template:NAME or template:NAME:TAG.")
        return self._blobs[digest]

    def _make(self, name: str) -> str:
        template, _ = host.call("template", name=name)
        with tarfile.open(fileobj=(layer := io.BytesIO()), mode="w") as archive:
            archive.addfile(tarfile.TarInfo(template["disk"]))
        image_id = self._dockerd.call("POST", "/images/create?fromSrc=-", layer.getvalue())[
            "status"
        ]
        folder = self._dockerd.image(image_id).folders[0]
        # Two names may be for one disk, and the new disk must stay the one that is seen.
        if folder not in self._mounts or template["path"] == TEMPLATE:
            overlay.bind(template["path"], folder)
            self._mounts.append(folder)
        stub = self._add("layer.v1.tar", layer.getvalue())
        config = {
            "architecture": "amd64",
            "os": "linux",
            "config": json.loads(template["config"]),
            "rootfs": {"type": "layers", "diff_ids": [stub["digest"]]},
            "history": [{"created_by": "template"}],
        }
        manifest = {
            "schemaVersion": 2,
            "config": self._add("config.v1+json", json.dumps(config).encode()),
            "layers": [stub],
        }
        return str(self._add("manifest.v1+json", json.dumps(manifest).encode())["digest"])

    def _add(self, kind: str, blob: bytes) -> dict[str, object]:
        digest = f"sha256:{hashlib.sha256(blob).hexdigest()}"
        self._blobs[digest] = blob
        return {"mediaType": f"{_TYPE}.{kind}", "digest": digest, "size": len(blob)}
