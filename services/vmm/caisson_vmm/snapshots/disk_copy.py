"""Copies a stored disk's files to a new disk, for a size that the disk itself cannot take.

A guest wrote that file system, so it is read only inside a VM. That VM has the agent's disk as
its template, and so runs none of the sandbox's programs. The stored disk does not change.
"""

import asyncio
import secrets
from contextlib import suppress
from pathlib import Path

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.failpoints import failpoint
from caisson_lib.base.tasks import concurrently
from caisson_proto.api.v1.process_pb2 import Command
from caisson_proto.vmm.v1.machine_pb2 import AttachedVolume, MachineRef
from caisson_proto.vmm.v1.storage_pb2 import MachineSpec, ServedFile, StoredFile
from caisson_vmm.agent.start_command import run_to_end
from caisson_vmm.host import layout
from caisson_vmm.host.sparse import make_empty, share
from caisson_vmm.images.disks import format_disk
from caisson_vmm.machines.machine import Machine
from caisson_vmm.machines.manager import BASE_PREFIX, MachineManager
from caisson_vmm.model.errors import disk_full
from caisson_vmm.serving.files import ServedFiles

_OLD, _NEW = layout.VOLUMES[:2]
_VOLUMES = (AttachedVolume(path="/old", read_only=True), AttachedVolume(path="/new"))
_IMAGES = (layout.KERNEL, layout.INITRD, layout.AGENT)
_OWN_DISK_MIB = 64
# Less than the scheduler waits.
_COPY_SECONDS = 3000
_WATCH_SECONDS = 0.025
# Named on its own, `xattr` makes it an error to lose one. The first error ends the copy.
# Only syncfs tells of a write that the drive failed. Neither `cp` nor `umount` does.
_SCRIPT = """
set -eo pipefail
/usr/bin/cp --archive --preserve=xattr /old/. /new 2>&1 | busybox head -n 1 | busybox tail -c 300
/usr/bin/python3 -c 'from caisson_guest.system.linux import syncfs; syncfs(3)' 3</new 2>&1 |
  busybox tail -n 1
busybox umount /new
"""
_COPY = Command(argv=["/usr/bin/busybox", "sh", "-c", _SCRIPT], user="root", cwd="/")


async def copy_files(
    machines: MachineManager, files: ServedFiles, stored: StoredFile, spec: MachineSpec, into: Path
) -> None:
    """Gives the folder `into`, which has the images of `spec`, a disk of that spec's size."""
    own = MachineSpec(shape=spec.shape, platform=spec.platform, volumes=_VOLUMES)
    own.images.update({name: spec.images[name] for name in _IMAGES})
    own.images[layout.TEMPLATE] = spec.images[layout.AGENT]

    async def fill(folder: Path) -> None:
        for name in _IMAGES:
            share(into / name, folder / name)
        share(into / layout.AGENT, folder / layout.TEMPLATE)
        for name in layout.VOLUMES[len(_VOLUMES) :]:
            make_empty(folder / name, layout.EMPTY_VOLUME_BYTES)
        await format_disk(folder / layout.DISK, _OWN_DISK_MIB)
        await format_disk(empty := folder / "empty", spec.shape.disk_mib, growable=True)
        await files.copy_drive(empty, folder / _NEW)
        old = await files.serve(folder / _OLD, ServedFile(content=stored, writable=True))
        await files.pin([old])

    ref = MachineRef(sandbox_id=BASE_PREFIX + secrets.token_hex(8))
    async with machines.lock(ref.sandbox_id), machines.starting(ref, own, fill, None) as machine:
        await machine.launch(cold=True)
        async with concurrently(_keep_reserve(machines)):
            await _copy(machine)
        await failpoint("vmm.start.copied")
        share(machine.folder / _NEW, into / layout.DISK)
        await machines.destroy(machine)


async def _keep_reserve(machines: MachineManager) -> None:
    """The disk guard leaves alone a VM that is starting, and would pause its neighbours instead."""
    with suppress(CaissonError):
        while True:
            machines.require_disk_space()
            await asyncio.sleep(_WATCH_SECONDS)
    raise disk_full("copy the files to a new disk")


async def _copy(machine: Machine) -> None:
    for slot in range(len(_VOLUMES)):
        await machine.mount_volume(slot)
    try:
        async with asyncio.timeout(_COPY_SECONDS):
            code, output = await run_to_end(machine.agent, _COPY)
    except TimeoutError:
        code, output = None, f"it took more than {_COPY_SECONDS} s"
    if code == 0:
        return
    size = machine.record.spec.shape.disk_mib
    if output.endswith("No space left on device"):
        raise CaissonError(
            Reason.IMPOSSIBLE_SIZE,
            f"The files do not fit on a disk of {size} MiB, and nothing was changed. "
            "Ask for a larger disk, or remove some files first.",
        )
    raise CaissonError(
        Reason.WRONG_STATE,
        f"The files could not be copied to a disk of {size} MiB, and nothing was changed. "
        f"Keep the disk's size, or mend the cause: {output}",
    )
