"""Firecracker under its jailer.

The jailer's root belongs to the VM's uid, so a VMM that a guest has taken over can put anything
there. No path inside it is used once the guest runs: every file has a second name, made
beforehand, in the VM's folder, which only root can enter.

Memory is saved by diff snapshots, all into one sparse file, whose data is then all that has
changed since the VM started.
"""

import asyncio
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from caisson_lib.link import GUEST_MAC, TAP
from caisson_proto.api.v1.sandbox_pb2 import Shape
from caisson_proto.vmm.v1.storage_pb2 import Platform
from caisson_vmm import layout
from caisson_vmm.drivers.driver import DriverError, Saved, host_cpu_name, read_state
from caisson_vmm.drivers.firecracker_api import request
from caisson_vmm.drivers.live_memory import correct
from caisson_vmm.free_space import require_room
from caisson_vmm.images import KERNEL_ARGUMENTS, Images, Progress
from caisson_vmm.jail import Jail, short_path
from caisson_vmm.sparse import data_ranges, make_empty

MAX_CPUS = 32
_API = "api"
_CHANGES = "changes"
_SAVED_STATE = "saved-state"
# A guest resets through the keyboard controller, which ends the VM. It has nothing else to probe.
_ARGUMENTS = f"{KERNEL_ARGUMENTS} reboot=k i8042.noaux i8042.nomux i8042.nopnp i8042.dumbkbd"


def boot_requests(shape: Shape) -> dict[str, dict[str, object]]:
    """The virtual hardware, by route. The guest finds the drives in this order."""
    return {
        "/machine-config": {
            "vcpu_count": shape.cpus,
            "mem_size_mib": shape.memory_mib,
            "track_dirty_pages": True,
        },
        "/boot-source": {
            "kernel_image_path": layout.KERNEL,
            "initrd_path": layout.INITRD,
            "boot_args": _ARGUMENTS,
        },
        **{
            f"/drives/{name}": {
                "drive_id": name,
                "path_on_host": name,
                "is_root_device": False,
                "is_read_only": name not in layout.WRITABLE,
                # By default a guest's flush would be dropped.
                "cache_type": "Writeback",
            }
            for name in layout.DRIVES
        },
        "/network-interfaces/net": {
            "iface_id": "net",
            "host_dev_name": TAP,
            "guest_mac": GUEST_MAC,
        },
        "/actions": {"action_type": "InstanceStart"},
    }


class Firecracker:
    overhead_mib = 128

    def __init__(self, images: Images) -> None:
        self._images = images
        self._programs = Path()
        self._version = ""

    async def prepare(self, progress: Progress) -> Platform:
        if not self._version:
            self._programs = await self._images.firecracker(progress)
            self._version = await _version_of(self._programs / "firecracker")
        return Platform(driver="firecracker", version=self._version, cpu=host_cpu_name())

    async def boot(self, jail: Jail, shape: Shape) -> None:
        if shape.cpus > MAX_CPUS:
            raise DriverError(f"Firecracker gives a VM at most {MAX_CPUS} CPUs")
        await self._launch(jail, [layout.KERNEL, layout.INITRD])
        for route, fields in boot_requests(shape).items():
            await _ask(jail, "PUT", route, **fields)

    async def restore(self, jail: Jail, shape: Shape) -> None:
        await self._launch(jail, [layout.STATE, layout.MEMORY])
        await _ask(
            jail,
            "PUT",
            "/snapshot/load",
            snapshot_path=layout.STATE,
            mem_backend={"backend_type": "File", "backend_path": layout.MEMORY},
            enable_diff_snapshots=True,
            resume_vm=True,
        )

    async def pause(self, jail: Jail) -> None:
        await _ask(jail, "PATCH", "/vm", state="Paused")

    async def resume(self, jail: Jail) -> None:
        await _ask(jail, "PATCH", "/vm", state="Resumed")

    async def save(self, jail: Jail, shape: Shape, keep_free: int) -> Saved:
        # A diff can miss a write: Firecracker 1.12 marks a network buffer dirty when the guest
        # offers it, not when a packet fills it, which may be after an earlier diff. The pages are
        # among the file's data all the same, so a restored VM's are checked against its mapping.
        # A booted VM's memory is anonymous and cannot be told from the rest of the process, so
        # it is written in full from the second time on.
        changes, memory = jail.folder / _CHANGES, jail.folder / layout.MEMORY
        restored, before = memory.exists(), changes.stat()
        is_diff = restored or not before.st_size
        # Every page that the guest has written is one of the process's own.
        most = _anonymous_bytes(jail.pid) if is_diff else shape.memory_mib << 20
        require_room(jail.folder, max(most - before.st_blocks * 512, 0) + keep_free)
        await _ask(
            jail,
            "PUT",
            "/snapshot/create",
            snapshot_type="Diff" if is_diff else "Full",
            snapshot_path=_SAVED_STATE,
            mem_file_path=_CHANGES,
        )
        if changes.stat().st_size != shape.memory_mib << 20:
            raise DriverError("Firecracker's memory file has the wrong size")
        changed = await asyncio.to_thread(_data_in, changes)
        if restored:
            await asyncio.to_thread(correct, changes, changed, jail.pid, memory)
        return Saved(read_state(jail.folder / _SAVED_STATE), changes, 0, changed)

    async def grow_drive(self, jail: Jail, name: str) -> None:
        await _ask(jail, "PATCH", f"/drives/{name}", drive_id=name, path_on_host=name)

    async def _launch(self, jail: Jail, source: Iterable[str]) -> None:
        if os.statvfs(jail.folder).f_flag & (os.ST_NODEV | os.ST_NOEXEC):
            raise DriverError(
                f"Firecracker's jailer cannot work in {jail.folder.parent}, which is mounted "
                "nodev or noexec. Move CAISSON_HOME to another file system"
            )
        program = (self._programs / "firecracker").resolve()
        name = re.sub("[^A-Za-z0-9]", "-", jail.folder.name)[:64]
        root = jail.folder / program.name / name / "root"
        _furnish(jail, root, source)
        jail.spawn(
            [
                self._programs / "jailer",
                *("--id", name, "--exec-file", program, "--chroot-base-dir", jail.folder),
                *("--uid", str(jail.uid), "--gid", str(jail.uid)),
                *("--", "--api-sock", _API, "--level", "Warning"),
            ]
        )
        await _wait_for_api(jail, root / _API)
        (jail.folder / _API).hardlink_to(root / _API)


def _furnish(jail: Jail, root: Path, source: Iterable[str]) -> None:
    """Links the VM's files into its root. Those that other VMs share stay root's."""
    root.mkdir(parents=True)
    for name in (_CHANGES, _SAVED_STATE):
        make_empty(jail.folder / name, 0)
    own = (*layout.WRITABLE, _CHANGES, _SAVED_STATE)
    for name in own:
        os.chown(jail.folder / name, jail.uid, jail.uid)
    for name in {*source, *layout.DRIVES, *own}:
        (root / name).hardlink_to(jail.folder / name)


async def _wait_for_api(jail: Jail, socket: Path) -> None:
    """Firecracker cannot inherit a socket or say when it listens, so this polls."""
    delay = 0.001
    while not jail.ended.is_set():
        if socket.exists() and await _listens(socket):
            return
        await asyncio.sleep(delay)
        delay = min(delay * 1.1, 0.1)
    raise DriverError(f"Firecracker did not start: {jail.read_log()[-500:]}")


async def _listens(socket: Path) -> bool:
    try:
        with short_path(socket) as path:
            _, writer = await asyncio.open_unix_connection(path)
    except ConnectionRefusedError:
        return False
    writer.close()
    return True


async def _ask(jail: Jail, method: str, route: str, /, **fields: object) -> None:
    await request(jail.folder / _API, method, route, fields)


async def _version_of(program: Path) -> str:
    """The major and minor version, on which the format of saved state depends."""
    process = await asyncio.create_subprocess_exec(
        program, "--version", stdout=asyncio.subprocess.PIPE
    )
    found = re.match(rb"Firecracker v(\d+\.\d+)\.", (await process.communicate())[0])
    if not found:
        raise DriverError(f"{program} does not tell its version")
    return found[1].decode()


def _anonymous_bytes(pid: int) -> int:
    with suppress(FileNotFoundError, ProcessLookupError):
        status = Path(f"/proc/{pid}/status").read_text()
        return sum(map(int, re.findall(r"^(?:RssAnon|VmSwap):\s+(\d+)", status, re.M))) << 10
    return 0


def _data_in(path: Path) -> list[tuple[int, int]]:
    with open(path, "rb", 0) as file:
        return list(data_ranges(file.fileno()))
