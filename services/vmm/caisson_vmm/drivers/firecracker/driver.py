"""Firecracker under its jailer.

The jailer's root belongs to the VM's uid, so a VMM that a guest has taken over can put anything
there. No path inside it is used once the guest runs: every file has a second name, made
beforehand, in the VM's folder, which only root can enter.

Firecracker saves its device state only together with a file of memory. A diff snapshot keeps that
file small, but does not say which pages it wrote, and holes cannot tell: ZFS stores written zeros
as holes. So a restored VM's changed pages are taken from its process instead.
"""

import asyncio
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from caisson_lib.base.guest_network import GUEST_MAC, TAP
from caisson_lib.base.libc import disable_huge_pages
from caisson_lib.model.platforms import version_numbers
from caisson_proto.api.v1.sandbox_pb2 import Shape
from caisson_proto.vmm.v1.storage_pb2 import Platform
from caisson_vmm.drivers.base import DriverError, Saved, read_state, version_of
from caisson_vmm.drivers.detect import host_cpu_name, host_kernel
from caisson_vmm.drivers.firecracker.api import request
from caisson_vmm.drivers.private_pages import changed_pages, record_regions
from caisson_vmm.drivers.throttling import firecracker_rate_limiter
from caisson_vmm.host import fuse, layout, served
from caisson_vmm.host.disk_budget import require_space
from caisson_vmm.host.jail import Jail, short_path
from caisson_vmm.host.sparse import make_empty, share
from caisson_vmm.host.spawn import FIRST_PASSED
from caisson_vmm.images.catalogue import Images
from caisson_vmm.images.firecracker import PINNED
from caisson_vmm.images.kernel import KERNEL_ARGUMENTS
from caisson_vmm.images.programs import Progress
from caisson_vmm.model.drive_limits import DriveLimit
from caisson_vmm.model.pages import PAGE
from caisson_vmm.model.resources import MAX_CPUS
from caisson_vmm.store.delta import Delta

_VERSION = rb"^Firecracker v(\d+\.\d+\.\d+)"
_API = "api"
_CHANGES = "changes"
_SAVED_STATE = "saved-state"
_FAULTS = "faults"
# A guest resets through the keyboard controller, which ends the VM. It has nothing else to probe.
_ARGUMENTS = f"{KERNEL_ARGUMENTS} reboot=k i8042.noaux i8042.nomux i8042.nopnp i8042.dumbkbd"
# From Linux 6.18, KVM offers guests CET: shadow stacks (CPUID leaf 7, ECX bit 7) and indirect
# branch tracking (EDX bit 20). Firecracker does not save their registers, so they are hidden.
_CET_BITS = {"ecx": 7, "edx": 20}


def reports_free_pages(version: str) -> bool:
    return version_numbers(version) >= (1, 14)


def boot_requests(shape: Shape, version: str) -> dict[str, dict[str, object]]:
    """The virtual hardware, by route. The guest finds the drives in this order."""
    return {
        "/machine-config": {
            "vcpu_count": shape.cpus,
            "mem_size_mib": shape.memory_mib,
            "track_dirty_pages": True,
        },
        "/cpu-config": {
            "cpuid_modifiers": [
                {
                    "leaf": "0x7",
                    "subleaf": "0x0",
                    "flags": 1,  # KVM_CPUID_FLAG_SIGNIFCANT_INDEX: the leaf has subleaves.
                    "modifiers": [
                        {"register": register, "bitmap": "0b" + ("0" + "x" * bit).rjust(32, "x")}
                        for register, bit in _CET_BITS.items()
                    ],
                }
            ]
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
        # The vmm never inflates it, so it takes no memory that the guest wants.
        "/balloon": {
            "amount_mib": 0,
            "deflate_on_oom": True,
            **({"free_page_reporting": True} if reports_free_pages(version) else {}),
        },
        "/actions": {"action_type": "InstanceStart"},
    }


def load_request(version: str) -> dict[str, object]:
    # Renamed in 1.13. An unknown field is refused, and the old name is deprecated.
    renamed = version_numbers(version) >= (1, 13)
    return {
        "snapshot_path": layout.STATE,
        "mem_backend": {"backend_type": "File", "backend_path": layout.MEMORY},
        "track_dirty_pages" if renamed else "enable_diff_snapshots": True,
    }


class Firecracker:
    overhead_mib = 128
    groups_drives = False

    def __init__(self, images: Images) -> None:
        self._images = images
        self._version = ""
        # The folder of each version that is known to be here.
        self._programs: dict[str, Path] = {}

    async def platform(self) -> Platform:
        if not self._version:
            if folder := self._images.configured_firecracker():
                self._version = await version_of(folder / "firecracker", _VERSION)
                self._programs[self._version] = folder
            else:
                self._version = PINNED.version
        return Platform(
            driver="firecracker", version=self._version, cpu=host_cpu_name(), kernel=host_kernel()
        )

    async def prepare(self, progress: Progress, version: str = "") -> Platform:
        platform = await self.platform()
        platform.version = version or platform.version
        await self._folder_of(platform.version, progress)
        return platform

    async def boot(self, jail: Jail, shape: Shape) -> None:
        if shape.cpus > MAX_CPUS:
            raise DriverError(f"Firecracker gives a VM at most {MAX_CPUS} CPUs")
        await self._launch(jail, self._version, [layout.KERNEL, layout.INITRD])
        for route, fields in boot_requests(shape, self._version).items():
            await _request(jail, "PUT", route, **fields)

    async def restore(self, jail: Jail, shape: Shape, version: str) -> None:
        await self._launch(jail, version, [layout.STATE, layout.MEMORY])
        await _request(jail, "PUT", "/snapshot/load", **load_request(version))
        record_regions(jail.pid, jail.folder / layout.MEMORY)
        await self.resume(jail)

    async def pause(self, jail: Jail) -> None:
        await _request(jail, "PATCH", "/vm", state="Paused")

    async def resume(self, jail: Jail) -> None:
        await _request(jail, "PATCH", "/vm", state="Resumed")

    async def is_out_of_space(self, jail: Jail) -> bool:
        return False  # It gives the guest an I/O error for any write that fails.

    async def save(self, jail: Jail, shape: Shape, keep_free: int) -> Saved:
        changes, memory = jail.folder / _CHANGES, jail.folder / layout.MEMORY
        if os.path.lexists(memory):
            try:
                state = await _diff(jail, shape, keep_free)
            finally:
                await asyncio.to_thread(os.truncate, changes, 0)
            return Saved(state, await asyncio.to_thread(changed_pages, jail.pid, memory))
        # A booted VM's memory is anonymous and cannot be told from the rest of the process, so the
        # file has to do. It began as zeros, which is what a hole reads as.
        if not (before := changes.stat()).st_size:
            state = await _diff(jail, shape, keep_free)
        else:
            # A later diff can miss a write: 1.12 marks a network buffer dirty when the guest
            # offers it, not when a packet fills it.
            growth = max((shape.memory_mib << 20) - before.st_blocks * 512, 0)
            state = await _snapshot(jail, "Full", growth + keep_free)
        written = await asyncio.to_thread(Delta.of_file, changes)
        if written.size != shape.memory_mib << 20:
            raise DriverError("Firecracker's memory file has the wrong size")
        return Saved(state, [*written.patches])

    async def grow_drive(self, jail: Jail, name: str) -> None:
        await _request(jail, "PATCH", f"/drives/{name}", drive_id=name, path_on_host=name)

    async def limit_drives(self, jail: Jail, limits: Mapping[str, DriveLimit]) -> None:
        for name, limit in limits.items():
            limiter = firecracker_rate_limiter(limit)
            await _request(jail, "PATCH", f"/drives/{name}", drive_id=name, rate_limiter=limiter)

    async def _folder_of(self, version: str, progress: Progress = lambda _: None) -> Path:
        if version not in self._programs:
            self._programs[version] = await self._images.firecracker(version, progress)
        return self._programs[version]

    async def _launch(self, jail: Jail, version: str, source: Iterable[str]) -> None:
        if os.statvfs(jail.folder).f_flag & (os.ST_NODEV | os.ST_NOEXEC):
            raise DriverError(
                f"Firecracker's jailer cannot work in {jail.folder.parent}, which is mounted "
                "nodev or noexec. Move CAISSON_HOME to another file system"
            )
        programs = await self._folder_of(version)
        program = (programs / "firecracker").resolve()
        name = re.sub("[^A-Za-z0-9]", "-", jail.folder.name)[:64]
        root = jail.folder / program.name / name / "root"
        _populate_root(jail, root, source)
        jailer: list[str | Path] = [
            programs / "jailer",
            *("--id", name, "--exec-file", program, "--chroot-base-dir", jail.folder),
            *("--uid", str(jail.uid), "--gid", str(jail.uid)),
            *("--", "--api-sock", _API, "--level", "Error"),
        ]
        # It inherits this. One byte written to released memory would otherwise take 2 MiB.
        disable_huge_pages()
        if jail.pager_device is None:
            jail.spawn(jailer)
        else:
            jail.spawn([*_mounting(root / served.MOUNT), *jailer], [jail.pager_device])
        await _wait_for_api(jail, root / _API)
        (jail.folder / _API).hardlink_to(root / _API)


def _populate_root(jail: Jail, root: Path, source: Iterable[str]) -> None:
    """Links the VM's files into its root. Those that other VMs share stay root's."""
    root.mkdir(parents=True)
    for name in (_CHANGES, _SAVED_STATE):
        make_empty(jail.folder / name, 0)
    own = (*layout.WRITABLE, _CHANGES, _SAVED_STATE)
    for name in own:
        os.chown(served.backing(jail.folder / name), jail.uid, jail.uid)
    for name in {*source, *layout.DRIVES, *own}:
        share(jail.folder / name, root / name)


def _mounting(point: Path) -> list[str | Path]:
    """A prefix for a command, which alone then has the served files there."""
    point.mkdir()
    options = ",".join(f"{key}={value}" for key, value in fuse.mount_options(FIRST_PASSED).items())
    mount = f'mount --internal-only -t fuse -o {options},nosuid,nodev,noexec,noatime caisson "$0"'
    script = f'{mount} && exec "$@" {FIRST_PASSED}<&-'
    return ["unshare", "--mount", "--propagation", "slave", "sh", "-c", script, point]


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


async def _request(jail: Jail, method: str, route: str, /, **fields: object) -> None:
    await request(jail.folder / _API, method, route, fields)


async def _snapshot(jail: Jail, kind: str, needed_bytes: int) -> bytes:
    """Writes memory to its file, and gives the device state."""
    require_space(jail.folder, needed_bytes)
    files = {"snapshot_path": _SAVED_STATE, "mem_file_path": _CHANGES}
    await _request(jail, "PUT", "/snapshot/create", snapshot_type=kind, **files)
    return read_state(jail.folder / _SAVED_STATE)


async def _diff(jail: Jail, shape: Shape, keep_free: int) -> bytes:
    """It writes each page that was written since the last, even one that has been released since.

    Such a page was the process's own at that time, or has taken a fault.
    """
    own, faults = _own_pages_and_faults(jail.pid)
    path = jail.folder / _FAULTS
    spent = int(path.read_text() or 0) if path.exists() else 0
    most = min(max(own, faults - spent) * PAGE, shape.memory_mib << 20)
    state = await _snapshot(jail, "Diff", most + keep_free)
    own, faults = _own_pages_and_faults(jail.pid)
    path.write_text(str(faults - own))
    return state


def _own_pages_and_faults(pid: int) -> tuple[int, int]:
    with suppress(FileNotFoundError, ProcessLookupError):
        status = Path(f"/proc/{pid}/status").read_text()
        kib = sum(map(int, re.findall(r"^(?:RssAnon|VmSwap):\s+(\d+)", status, re.M)))
        minor, _, major = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[7:10]
        return (kib << 10) // PAGE, int(minor) + int(major)
    return 0, 0
