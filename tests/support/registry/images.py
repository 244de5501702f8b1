"""Images as bytes. There is no public registry to take them from."""

import asyncio
import gzip
import hashlib
import io
import json
import tarfile
from dataclasses import dataclass, field
from functools import cache

import zstandard

from caisson_lib.settings import load_settings
from caisson_vmm.images.cache import Cache, Recipe
from caisson_vmm.images.debian import Debian
from caisson_vmm.images.programs import run
from tests.support.installation import CACHE

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"
_SYSTEM = """
cd tree; rm -rf usr/share usr/lib/x86_64-linux-gnu/gconv
for name in bin lib lib64; do mkdir -p usr/$name; ln -s usr/$name $name; done
chroot . /usr/bin/busybox --install -s /usr/bin
mkdir -p etc; echo root:x:0:0::/root:/bin/sh > etc/passwd; echo root:x:0: > etc/group
tar -czf ../result .
"""
# Debian has no program that is linked with musl, so one is compiled.
_MUSL_PROGRAM = """
ln -s usr/lib tools/lib; ln -s usr/lib64 tools/lib64
echo 'int puts(const char *); int main() { puts("linked with musl"); return 0; }' > tools/hello.c
musl=/usr/lib/x86_64-linux-musl
LD_SO=/lib/ld-musl-x86_64.so.1 chroot tools /usr/bin/tcc -nostdlib -o /hello \\
    $musl/crt1.o $musl/crti.o /hello.c $musl/libc.so $musl/crtn.o
mv tools/hello tree/usr/bin/hello
"""


def from_debian(name, trees, script):
    """The file `result` that a script makes from unpacked packages. It is made once."""
    cache = Cache(CACHE)
    debian = Debian(cache.root / "debian", load_settings().vmm)

    async def make(work, progress):
        for tree, packages in trees.items():
            await debian.unpack(packages, work / tree, progress)
        await run("sh", "-ec", script, cwd=work)
        return work / "result"

    return asyncio.run(cache.obtain(Recipe(name, name, [trees, script], make), print)).path


def glibc_layer():
    """With bash."""
    packages = ["libc6", "bash", "libtinfo6", "busybox"]
    return from_debian("test-glibc", {"tree": packages}, _SYSTEM).read_bytes()


def musl_layer():
    """With `hello`, which is linked with musl, and with neither bash nor glibc's libraries."""
    trees = {"tree": ["musl", "busybox-static"], "tools": ["tcc", "libc6", "musl", "musl-dev"]}
    return from_debian("test-musl", trees, _MUSL_PROGRAM + _SYSTEM).read_bytes()


def entry(name, content=b"", **fields):
    member = tarfile.TarInfo(name)
    member.size = len(content)
    for key, value in fields.items():
        setattr(member, key, value)
    return member, content


def folder(name, mode=0o755, **fields):
    return entry(name, type=tarfile.DIRTYPE, mode=mode, **fields)


def link(name, target, hard=False):
    return entry(name, type=tarfile.LNKTYPE if hard else tarfile.SYMTYPE, linkname=str(target))


def tar(*entries):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for member, content in entries:
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def digest(blob):
    return f"sha256:{hashlib.sha256(blob).hexdigest()}"


@cache
def _diff_id(layer):
    if layer.startswith(zstandard.FRAME_HEADER):
        return digest(zstandard.decompress(layer))
    return digest(gzip.decompress(layer) if layer.startswith(b"\x1f\x8b") else layer)


def descriptor(blob, media_type, **fields):
    return {"mediaType": media_type, "digest": digest(blob), "size": len(blob), **fields}


def index(*images):
    manifests = [descriptor(each.manifest, MANIFEST, platform=each.platform) for each in images]
    return json.dumps({"schemaVersion": 2, "mediaType": INDEX, "manifests": manifests}).encode()


@dataclass
class Image:
    layers: list
    defaults: dict = field(default_factory=dict)
    architecture: str = "amd64"

    @property
    def platform(self):
        return {"os": "linux", "architecture": self.architecture}

    @property
    def config(self):
        rootfs = {"type": "layers", "diff_ids": [_diff_id(layer) for layer in self.layers]}
        history = [{"created_by": "test"}] * len(self.layers)
        fields = {"config": self.defaults, "rootfs": rootfs, "history": history}
        return json.dumps(self.platform | fields).encode()

    @property
    def manifest(self):
        kind = "application/vnd.oci.image"
        parts = {
            "config": descriptor(self.config, f"{kind}.config.v1+json"),
            "layers": [descriptor(layer, f"{kind}.layer.v1.tar+gzip") for layer in self.layers],
        }
        return json.dumps({"schemaVersion": 2, "mediaType": MANIFEST, **parts}).encode()

    def oci_archive(self):
        blobs = {digest(blob)[7:]: blob for blob in (self.manifest, self.config, *self.layers)}
        files = (entry(f"blobs/sha256/{name}", blob) for name, blob in blobs.items())
        return tar(entry("oci-layout", b"{}"), entry("./index.json", index(self)), *files)

    def docker_archive(self):
        """As `docker save | gzip` gave it before Docker 25, where a repeated layer is a link."""
        names = [f"{number}/layer.tar" for number in range(len(self.layers))]
        files = [entry("config.json", self.config)]
        for name, layer in zip(names, self.layers, strict=True):
            first = names[self.layers.index(layer)]
            files.append(entry(name, layer) if first == name else link(name, f"../{first}"))
        manifest = json.dumps([{"Config": "config.json", "Layers": names}]).encode()
        return gzip.compress(tar(*files, entry("manifest.json", manifest)), 1)
