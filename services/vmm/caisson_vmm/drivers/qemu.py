"""QEMU's `microvm` machine, on KVM or under software emulation.

QEMU opens its files as root, then enters an empty root and drops to the jail's uid before it reads
any saved state or runs any guest code. Guest memory is always a private mapping of a file, so a
snapshot is the device state plus the pages that are no longer the file's.

When the balloon releases a page of a file that QEMU itself has mapped, QEMU punches a hole in the
file, or from 8.2 on keeps the page if the file is read-only. Other VMs share that file. So a
restored QEMU is given anonymous memory, over which the vmm maps the file before the state is
loaded. QEMU then only drops its copy of the page, and cannot write to the file.
"""

import asyncio
import logging
import os
import re
import shutil
import socket
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress

from qemu.qmp import QMPClient, QMPError

from caisson_lib.base.guest_network import GUEST_MAC, TAP
from caisson_proto.api.v1.sandbox_pb2 import Shape
from caisson_proto.vmm.v1.storage_pb2 import Platform
from caisson_vmm.drivers.base import DriverError, Saved, read_state, version_of
from caisson_vmm.drivers.detect import host_cpu, host_cpu_name, host_kernel
from caisson_vmm.drivers.private_pages import changed_pages
from caisson_vmm.drivers.throttling import qemu_throttle
from caisson_vmm.host import layout, served
from caisson_vmm.host.jail import Jail, short_path
from caisson_vmm.host.remap import map_privately
from caisson_vmm.host.sparse import share
from caisson_vmm.host.spawn import FIRST_PASSED
from caisson_vmm.images.kernel import KERNEL_ARGUMENTS
from caisson_vmm.images.programs import Progress
from caisson_vmm.model.drive_limits import DriveLimit

PROGRAM = "qemu-system-x86_64"
# x86-64-v2, which current wheels need. Newer vector units are slower to emulate than to lack.
_EMULATED_CPU = "Westmere-v1,+rdrand"
_MONITOR = "qmp"
_SAVED_STATE = "saved-state"
# Without `page-poison`, no guest expects a released page to hold zeros. Whatever is added to the
# devices goes last, where a state that was saved without it ignores it.
_BALLOON = "virtio-balloon-device,free-page-reporting=on,page-poison=off"
# By default a restore would reopen each file, from inside the empty root, and drop the page cache
# of the images that every VM shares.
_DRIVE = "format=raw,if=none,auto-read-only=off,file.locking=off,file.drop-cache=off"

logging.getLogger("qemu.qmp").setLevel(logging.CRITICAL + 1)  # Its failures are raised as well.


def machine_arguments(
    shape: Shape, emulated: bool, memory: str = "memory-backend-ram"
) -> list[str]:
    """The virtual hardware, with file names relative to the VM's folder."""
    options = [
        ("-machine", "microvm,acpi=on,pcie=off,usb=off,rtc=on,mem-merge=off,memory-backend=ram"),
        ("-accel", "tcg,tb-size=128" if emulated else "kvm"),
        ("-cpu", _EMULATED_CPU if emulated else "host"),
        ("-smp", str(shape.cpus)),
        ("-m", f"{shape.memory_mib}M"),
        ("-object", f"{memory},id=ram,size={shape.memory_mib}M,share=off,merge=off"),
        ("-global", "virtio-mmio.force-legacy=off"),
        # A device-only state has neither a configuration nor a description section.
        ("-machine", "suppress-vmdesc=on"),
        ("-global", "migration.send-configuration=off"),
        # After a restore it would send RARP frames, which the gateway records as the guest's.
        ("-global", "migration.announce-rounds=0"),
        ("-display", "none"),
        ("-chardev", "stdio,id=console,signal=off"),
        ("-serial", "chardev:console"),
    ]
    for name in layout.DRIVES:
        access = "werror=enospc,discard=unmap" if name in layout.WRITABLE else "readonly=on"
        drive = f"id={name},file.filename={name},{_DRIVE},{access}"
        options += [("-drive", drive), ("-device", f"virtio-blk-device,drive={name}")]
    options += [
        ("-netdev", f"tap,id=net,ifname={TAP},script=no,downscript=no"),
        ("-device", f"virtio-net-device,netdev=net,mac={GUEST_MAC}"),
        ("-device", _BALLOON),
    ]
    flags = ["-nodefaults", "-no-user-config", "-no-reboot"]
    return [*flags, *(word for option in options for word in option)]


def emulation_arguments() -> str:
    """What a kernel needs on its command line to run reliably under software emulation."""
    # The guest's TSC is the host's. Left to time it against the emulated PIT, the kernel often
    # fails and then hangs. On x86, BogoMIPS is twice the TSC's rate in MHz.
    khz = round(float(host_cpu()["bogomips"]) * 500)
    # Before QEMU 8.0, CMPXCHG16B can leave an operand in EFLAGS, and the next interrupt then ends
    # in a panic. The kernel's allocator does without it; programs still see it in CPUID.
    stable = f"tsc_early_khz={khz} tsc=reliable clearcpuid=cx16"
    # Hardening is dear to emulate, and emulation is no security boundary with it or without.
    return f"{stable} mitigations=off init_on_alloc=0"


def jail_arguments(uid: int, version: tuple[int, int]) -> list[str]:
    root = ["-run-with", "chroot=root"] if version >= (8, 1) else ["-chroot", "root"]
    user = ["-run-with", f"user={uid}:{uid}"] if version >= (9, 1) else ["-runas", f"{uid}:{uid}"]
    # The filter is loaded before the change of uid, so it must let set*uid through. Once the
    # capabilities are gone, those calls can do nothing.
    return [*root, *user, "-sandbox", "on,obsolete=deny,spawn=deny,resourcecontrol=deny"]


class Qemu:
    groups_drives = True

    def __init__(self, emulated: bool, aslr: bool = True) -> None:
        self.overhead_mib = 384 if emulated else 192
        self._emulated, self._aslr = emulated, aslr
        self._program = ""
        self.version = (0, 0)

    async def platform(self) -> Platform:
        if not self._program:
            program = shutil.which(PROGRAM)
            if not program:
                raise DriverError(f"{PROGRAM} is missing. Install qemu-system-x86")
            major, minor = (await version_of(program, rb"version (\d+\.\d+)")).split(".")
            self._program, self.version = program, (int(major), int(minor))
        return Platform(
            driver="qemu",
            version="{}.{}".format(*self.version),
            cpu=f"emulated {_EMULATED_CPU}" if self._emulated else host_cpu_name(),
            kernel=host_kernel(),
        )

    async def prepare(self, progress: Progress, version: str = "") -> Platform:
        return await self.platform()

    async def boot(self, jail: Jail, shape: Shape) -> None:
        with open(jail.folder / layout.MEMORY, "xb") as memory:
            memory.truncate(shape.memory_mib << 20)
        # With no keyboard controller, a triple fault is how a guest resets, which ends the VM.
        arguments = f"{KERNEL_ARGUMENTS} reboot=t"
        if self._emulated:
            arguments += f" {emulation_arguments()}" + ("" if self._aslr else " norandmaps")
        source = ["-kernel", layout.KERNEL, "-initrd", layout.INITRD, "-append", arguments]
        # With no announcements, a restored QEMU crashes when a guest that took this feature resets
        # its network device, as at a shutdown. A restore still offers it, for guests that have it.
        source += ["-global", "virtio-net-device.guest_announce=off"]
        # This file is the VM's own and has only holes, so QEMU may punch it.
        backend = f"memory-backend-file,mem-path={layout.MEMORY}"
        self._launch(jail, [*machine_arguments(shape, self._emulated, backend), *source])
        async with _monitor(jail) as monitor:
            with monitor.listener("RESUME") as resumed:
                if await _status(monitor) not in ("running", "io-error"):
                    await resumed.get()

    async def restore(self, jail: Jail, shape: Shape, version: str) -> None:
        memory, state = FIRST_PASSED + 1, FIRST_PASSED + 2
        # A shell opens them, since the vmm must not open a file that the pager serves.
        opening = [
            "/bin/sh",
            "-c",
            f'exec "$@" {memory}<"$0" {state}<{layout.STATE}',
            layout.MEMORY,
        ]
        arguments = [*machine_arguments(shape, self._emulated), "-incoming", "defer"]
        self._launch(jail, arguments, opening)
        # `fd:` is deprecated for plain files, but is all that older versions have.
        source = f"fd:{state}"
        if self.version >= (8, 2):
            share(jail.folder / layout.STATE, jail.folder / "root" / _SAVED_STATE)
            source = f"file:/{_SAVED_STATE}"
        async with _monitor(jail) as monitor:
            await load(monitor, jail.pid, shape, memory, source)

    async def pause(self, jail: Jail) -> None:
        async with _monitor(jail) as monitor:
            await monitor.execute("stop")

    async def resume(self, jail: Jail) -> None:
        async with _monitor(jail) as monitor:
            await monitor.execute("cont")

    async def is_out_of_space(self, jail: Jail) -> bool:
        async with _monitor(jail) as monitor:
            return await _status(monitor) == "io-error"

    async def save(self, jail: Jail, shape: Shape, keep_free: int) -> Saved:
        # The root is read-only to QEMU, so it cannot swap this file for a link.
        path = jail.folder / "root" / layout.STATE
        try:
            path.touch(0o600)
            os.chown(path, jail.uid, jail.uid)
            async with _monitor(jail) as monitor:
                # Despite its name, this needs no Xen: it is the migration stream without RAM.
                arguments = {"filename": f"/{layout.STATE}", "live": False}
                await monitor.execute("xen-save-devices-state", arguments)
            state = read_state(path)
        finally:
            path.unlink(missing_ok=True)
        memory = jail.folder / layout.MEMORY
        return Saved(state, await asyncio.to_thread(changed_pages, jail.pid, memory))

    async def grow_drive(self, jail: Jail, name: str) -> None:
        async with _monitor(jail) as monitor:
            size = served.backing(jail.folder / name).stat().st_size
            await monitor.execute("block_resize", {"device": name, "size": size})

    async def limit_drives(self, jail: Jail, limits: Mapping[str, DriveLimit]) -> None:
        async with _monitor(jail) as monitor:
            for name, limit in limits.items():
                await monitor.execute("block_set_io_throttle", qemu_throttle(name, limit))

    def _launch(self, jail: Jail, arguments: list[str], prefix: Sequence[str] = ()) -> None:
        (jail.folder / "root").mkdir()
        (jail.folder / "root").chmod(0o711)
        # Listening here spares waiting for QEMU to make the socket.
        with socket.socket(socket.AF_UNIX) as listener, short_path(jail.folder / _MONITOR) as path:
            listener.bind(path)
            listener.listen()
            argv = [
                *prefix,
                self._program,
                *arguments,
                *jail_arguments(jail.uid, self.version),
                *("-name", f"caisson-{jail.folder.name}"),
                *("-chardev", f"socket,id=qmp,fd={FIRST_PASSED},server=on,wait=off"),
                *("-mon", "chardev=qmp,mode=control"),
            ]
            jail.spawn(argv, [listener.fileno()])


async def load(monitor: QMPClient, pid: int, shape: Shape, memory: int, source: str) -> None:
    """Runs a QEMU that waits for its state. `memory` is its descriptor for the memory's file."""
    answer = await monitor.execute("human-monitor-command", {"command-line": "gpa2hva 0"})
    if not (found := re.search(r"\(ram\) is (0x[0-9a-f]+)", str(answer))):
        raise DriverError(f"QEMU does not tell where the guest's memory is: {answer}")
    try:
        await asyncio.to_thread(
            map_privately, pid, int(found[1], 16), shape.memory_mib << 20, memory
        )
    except OSError as error:
        raise DriverError(f"cannot map the guest's memory into QEMU: {error.strerror}") from None
    with monitor.listener("RESUME") as resumed:
        await monitor.execute("migrate-incoming", {"uri": source})
        await resumed.get()


async def _status(monitor: QMPClient) -> object:
    answer = await monitor.execute("query-status")
    return answer.get("status") if isinstance(answer, dict) else None


@asynccontextmanager
async def _monitor(jail: Jail) -> AsyncIterator[QMPClient]:
    monitor = QMPClient()
    try:
        with short_path(jail.folder / _MONITOR) as path:
            await monitor.connect(path)
        yield monitor
    except (QMPError, EOFError) as error:
        raise DriverError(f"QEMU: {error}") from None
    finally:
        with suppress(QMPError, EOFError, OSError):
            await monitor.disconnect()
