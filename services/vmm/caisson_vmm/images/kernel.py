"""The guest's kernel: Debian's cloud build, as the ELF file that both VMMs can start."""

import asyncio
import struct
from pathlib import Path

import zstandard

from caisson_lib.base import guest_network
from caisson_vmm.images.cache import Image, Recipe
from caisson_vmm.images.debian import SUITE, Debian
from caisson_vmm.images.programs import Progress, run
from caisson_vmm.model.errors import BuildError

KERNEL_ARGUMENTS = " ".join(
    [
        "console=ttyS0 quiet panic=-1 pci=off",
        # These two misread a starved or paused VM as broken hardware.
        "no_timer_check nowatchdog",
        "cryptomgr.notests audit=0",
        # CET's registers do not survive Firecracker's snapshots.
        "ibt=off nousershstk",
        # A huge page dirties 2 MiB for one byte written, and snapshots store what is dirty.
        "transparent_hugepage=madvise",
        f"caisson.address={guest_network.GUEST_ADDRESS}/{guest_network.PREFIX_LENGTH}",
        f"caisson.gateway={guest_network.GATEWAY_ADDRESS}",
        f"caisson.port={guest_network.AGENT_PORT}",
    ]
)
MODULES = "usr/lib/modules"
_METAPACKAGE = "linux-image-cloud-amd64"


def package_recipe(debian: Debian) -> Recipe:
    """A tar file of the kernel's package. All else is made from it, so that the versions agree."""

    async def make(work: Path, progress: Progress) -> Path:
        tree = work / "tree"
        await debian.unpack(await debian.dependencies(_METAPACKAGE, progress), tree, progress)
        await run("tar", "-cf", work / "package.tar", "-C", tree, "boot", MODULES)
        return work / "package.tar"

    return Recipe("kernel-package", "the kernel's package", [1, SUITE, _METAPACKAGE], make)


def kernel_recipe(package: Image) -> Recipe:
    async def make(work: Path, _: Progress) -> Path:
        await run("tar", "-xf", package.path, "-C", work, "boot")
        (packed,) = work.glob("boot/vmlinuz-*")
        path = work / "vmlinux"
        await asyncio.to_thread(lambda: path.write_bytes(extract_elf(packed.read_bytes())))
        return path

    return Recipe("kernel", "the kernel", [1, package.digest], make)


async def unpack_modules(package: Image, tree: Path) -> Path:
    """Puts the modules in their usual place in a tree, in a folder named after the release."""
    await run("tar", "-xf", package.path, "-C", tree, MODULES)
    (folder,) = (tree / MODULES).iterdir()
    return folder


def extract_elf(bz_image: bytes) -> bytes:
    """Follows the setup header of the x86 boot protocol to the compressed kernel."""
    if len(bz_image) < 0x250 or bz_image[0x202:0x206] != b"HdrS":
        raise BuildError("The kernel in Debian's package is not a bzImage.")
    offset, length = struct.unpack_from("<II", bz_image, 0x248)
    start = (bz_image[0x1F1] + 1) * 512 + offset
    payload = bz_image[start : start + length]
    if not payload.startswith(zstandard.FRAME_HEADER):
        raise BuildError("The kernel in Debian's package is not compressed with zstd.")
    return zstandard.ZstdDecompressor().decompressobj().decompress(payload)
