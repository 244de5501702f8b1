"""Runs one command in a machine that QEMU emulates with AMD-V. It has no network device."""

import asyncio
import os
import shlex
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from caisson_lib.settings import load_settings
from caisson_vmm.drivers.qemu import emulation_arguments
from caisson_vmm.images import Images
from caisson_vmm.images.agent import runtime_recipe
from caisson_vmm.images.cache import Cache
from caisson_vmm.images.debian import Debian
from caisson_vmm.images.initrd import initrd_recipe
from caisson_vmm.images.kernel import package_recipe
from tests.support.emulated_host.tree import CHECKOUT, FIRECRACKER, fill, store_images

_NICENESS = -15
_MODULES = ("virtio_blk", "ext4", "fuse", "kvm_amd", "tun")
_INITRD = """\
busybox mount -t devtmpfs dev /dev
busybox mount -t ext4 -o noatime,nobarrier /dev/vda /root
busybox mount -t ext4 -o ro /dev/vdb /root/agent
busybox mount --move /dev /root/dev
exec busybox switch_root /root /init
"""
_INIT = """\
#!/bin/bash -e
export PATH=/usr/sbin:/usr/bin
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t cgroup2 cgroup /sys/fs/cgroup
mount -t tmpfs -o mode=755 run /run
mkdir /dev/pts /dev/shm
mount -t devpts devpts /dev/pts
mount -t tmpfs shm /dev/shm
ln -s /proc/self/fd /dev/fd
echo /modprobe > /proc/sys/kernel/modprobe
echo emulated-host > /proc/sys/kernel/hostname
ip link set lo up
cd {checkout}
set +e
exec 3<> /dev/vport*p1
cat <&3 > /dev/null &
env {environment} {command} < /dev/null >&3 2>&1 3>&-
echo $? > /dev/vport*p2
echo b > /proc/sysrq-trigger
"""
# The agent's disk has this kernel's modules, and a modprobe to load them.
_MODPROBE = '#!/bin/sh\nexec /usr/sbin/chroot /agent /usr/sbin/modprobe "$@"\n'
_KERNEL_ARGUMENTS = (
    "console=ttyS0 quiet panic=-1 reboot=t no_timer_check nowatchdog cryptomgr.notests audit=0"
    # QEMU translates a program anew at each new address, which triples the cost of a short one.
    " norandmaps"
)


def run(command, cache, patience, extra=()):
    """Gives the command's exit code. What it prints appears on our standard output.

    `extra` are more files and folders to copy in, each to the path that it has here.
    """
    images, initrd, cached = asyncio.run(_build_images(cache))
    with tempfile.TemporaryDirectory(prefix="caisson-emulated-host-", dir="/var/tmp") as name:
        folder = Path(name)
        print("Copying the emulated host's files", flush=True)
        _make_disk(folder, command, cache, [*cached, *extra], vars(images).values())
        print("Starting the emulated host", flush=True)
        qemu = _qemu(images.kernel.path, initrd.path, images.agent.path)
        # At the end of its input QEMU would close the output's port, and writers would block.
        with subprocess.Popen(
            qemu, bufsize=0, cwd=folder, stdin=subprocess.PIPE, preexec_fn=_claim_a_core
        ) as process:
            try:
                if _wait(process, patience):
                    raise SystemExit(f"QEMU ended with status {process.returncode}.")
                problem = "ended without a result"
            except subprocess.TimeoutExpired:
                problem = f"did not finish in {patience} s"
            finally:
                process.kill()
        if status := (folder / "status").read_text().strip():
            return int(status)
        console = (folder / "console").read_text(errors="replace")[-4000:]
        raise SystemExit(f"The emulated host {problem}. Its console ends with:\n{console}")


def _wait(qemu, seconds):
    """Sends a byte each second, whose interrupt wakes the machine.

    While it runs a nested guest, QEMU now and then loses the signal that an interrupt is pending.
    If that was the one-shot timer's, the machine would sleep until some other came.
    """
    for _ in range(seconds):
        with suppress(subprocess.TimeoutExpired):
            return qemu.wait(1)
        with suppress(BrokenPipeError):
            qemu.stdin.write(b".")
    return qemu.wait(0)


def _claim_a_core():
    """It has one CPU and the most to do, and would otherwise weigh as much as any one sandbox."""
    os.setsid()
    os.nice(_NICENESS)
    # Where the kernel shares time between sessions, only this counts.
    with suppress(FileNotFoundError):
        Path("/proc/self/autogroup").write_text(str(_NICENESS))


async def _build_images(path):
    settings = load_settings().vmm
    images = await Images(path, settings).build("base", print)
    cache = Cache(path)
    debian = Debian(cache.root / "debian", settings)
    package = await cache.obtain(package_recipe(debian), print)
    runtime = await cache.obtain(runtime_recipe(debian), print)
    recipe = initrd_recipe(debian, package, "emulated-host-initrd", _MODULES, _INITRD)
    used = [image.path for image in (*vars(images).values(), package, runtime)]
    return images, await cache.obtain(recipe, print), used


def _make_disk(folder, command, cache, cached, images):
    environment = {
        "PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin",
        "HOME": "/root",
        "LANG": "C.UTF-8",
        "PYTHONUNBUFFERED": "1",
        "CAISSON_VMM_CACHE_DIR": cache,
        "CAISSON_VMM_FIRECRACKER_DIR": FIRECRACKER,
        **{name: value for name, value in os.environ.items() if name.startswith("TESTS_LEDGER_")},
    }
    init = _INIT.format(
        checkout=shlex.quote(str(CHECKOUT)),
        environment=shlex.join(f"{name}={value}" for name, value in environment.items()),
        command=shlex.join(command),
    )
    with tempfile.TemporaryDirectory(dir=folder) as name:
        tree = Path(name)
        tree.chmod(0o755)
        fill(tree, cache, cached)
        store_images(tree, images)
        for script, text in {"init": init, "modprobe": _MODPROBE}.items():
            (tree / script).write_text(text)
            (tree / script).chmod(0o755)
        features = ["-O", "^has_journal,^metadata_csum,uninit_bg", "-b", "4096"]
        mke2fs = ["mke2fs", "-q", "-t", "ext4", *features, "-d", tree, folder / "disk", "32G"]
        subprocess.run(mke2fs, check=True, stdout=subprocess.DEVNULL)


def _qemu(kernel, initrd, agent):
    options = [
        ("-machine", "q35,sata=off,smbus=off"),
        ("-accel", "tcg,tb-size=1024"),
        # With ERMS, memory is copied by `rep movsb`, which QEMU does a byte at a time.
        ("-cpu", "max,la57=off,erms=off,avx2=off"),
        ("-m", "6G"),
        ("-display", "none"),
        ("-kernel", kernel),
        ("-initrd", initrd),
        ("-append", f"{_KERNEL_ARGUMENTS} {emulation_arguments()}"),
        ("-serial", "file:console"),
        ("-drive", "file=disk,format=raw,if=virtio,cache=unsafe"),
        ("-drive", f"file={str(agent).replace(',', ',,')},format=raw,if=virtio,readonly=on"),
        ("-device", "virtio-serial-pci"),
        ("-chardev", "stdio,id=output,signal=off"),
        ("-device", "virtserialport,chardev=output,nr=1"),
        ("-chardev", "file,id=status,path=status"),
        ("-device", "virtserialport,chardev=status,nr=2"),
    ]
    return [
        *("setpriv", "--pdeathsig", "KILL"),
        *("qemu-system-x86_64", "-nodefaults", "-no-user-config", "-no-reboot"),
        *(word for option in options for word in option),
    ]
