"""Memory that Firecracker 1.12.1 saved is resumed by a worker whose own version is newer.

The guest has over 3 GiB, which Firecracker maps in two parts. This comes last, since it leaves
the installation on the pinned version, which the emulated host may not have.
"""

import asyncio
import subprocess
from pathlib import Path

from caisson_proto.api.v1.sandbox_pb2 import Shape
from caisson_vmm.drivers.detect import host_kernel
from caisson_vmm.host import layout
from caisson_vmm.images.cache import LAYOUT, file_digest
from caisson_vmm.images.firecracker import RELEASES, fetch
from caisson_vmm.store import manifests
from tests.support.emulated_host.tree import STORED_IMAGES
from tests.support.installation import CACHE
from tests.support.worker import Worker

OLD = RELEASES["1.12.1"]
LARGE = Shape(cpus=1, memory_mib=3584, disk_mib=512)
FILL = "head -c 8M /dev/urandom >> /dev/shm/memory"
SUM = "sha256sum /dev/shm/memory"


def as_the_first_release_wrote_it(path, keys):
    manifest = manifests.decode(path.name, path.read_bytes(), keys)
    manifest.spec.platform.version = "1.12"
    manifest.spec.platform.ClearField("kernel")
    path.write_bytes(manifests.encode(path.name, manifest, keys.for_object(path.name)))


def boot_from(installation, folder):
    if str(installation.settings.vmm.firecracker_dir or "") != str(folder):
        installation.configure({"vmm": {"firecracker_dir": folder}})
        installation.kill("vmm")
        installation.wait_ready("vmm")


def test_an_upgrade_strands_no_memory(installation):
    with Worker(installation) as worker:
        boot_from(installation, asyncio.run(fetch(OLD, CACHE / LAYOUT, print)))
        worker.prepare(shape=LARGE)
        if STORED_IMAGES.exists():
            subprocess.run(["cp", "-rlfT", STORED_IMAGES, worker.home.path / "store"], check=True)
        with worker.machine(shape=LARGE) as ref:
            written = worker.run(ref, f"{FILL}; {SUM}").stdout
            snapshot = worker.snapshot(ref, leave_paused=True)
        as_the_first_release_wrote_it(worker.home.path / "store/v1/objects" / snapshot, worker.keys)

        boot_from(installation, "")
        # Saved again, it is still that version's.
        for _ in range(2):
            with worker.machine(snapshot_id=snapshot) as ref:
                assert worker.run(ref, SUM).stdout == written
                assert (
                    file_digest(Path(f"/proc/{worker.pid(ref)}/exe")) == OLD.digests["firecracker"]
                )
                platform = layout.read_record(worker.folder(ref)).spec.platform
                assert (platform.version, platform.kernel) == (OLD.version, host_kernel())
                written = worker.run(ref, f"{FILL}; {SUM}").stdout
                snapshot = worker.snapshot(ref, leave_paused=True)
