"""ext4 images, made without mounting them. Features are spelled out, as hosts' defaults differ."""

import asyncio
import os
from pathlib import Path

from caisson_lib.base.errors import CaissonError, Reason
from caisson_vmm.images.programs import run
from caisson_vmm.model.errors import BuildError

_BLOCK = 4096
_INODE = 256
_FEATURES = "none,dir_index,dir_nlink,ext_attr,extent,extra_isize,filetype,flex_bg,huge_file"
_FEATURES += ",large_file,sparse_super"
# This spares the copies of the superblock, but Linux cannot grow such a filesystem once mounted.
_FIXED_SIZE = "sparse_super2"
_MKE2FS = ("mke2fs", "-q", "-F", "-t", "ext4", "-m", "0", "-b", str(_BLOCK), "-I", str(_INODE))


async def format_disk(
    path: Path, size_mib: int, journal: bool = True, growable: bool = False
) -> None:
    """Makes an empty filesystem that is nearly all holes, so that copies are cheap."""
    with path.open("wb") as file:
        file.truncate(size_mib << 20)
    # mke2fs punches a hole over the whole file, and so knows that the inode tables are zero. It
    # marks them as such, which leaves the guest's kernel nothing to initialise.
    options = "discard,lazy_itable_init=0,lazy_journal_init=1,num_backup_sb=0,root_owner=0:0"
    features = f"{_FEATURES},{'meta_bg' if growable else _FIXED_SIZE},metadata_csum,64bit"
    try:
        await run(
            *_MKE2FS,
            *("-O", features + ",has_journal" * journal),
            *("-E", f"{options},packed_meta_blocks=1"),
            *("-i", "8192"),
            path.absolute(),
        )
    except BuildError as error:
        path.unlink()
        full = "No space left on device" in error.message
        raise CaissonError(
            Reason.DISK_FULL if full else Reason.INTERNAL,
            f"A disk of {size_mib} MiB could not be formatted in {path.parent}. {error.message}",
        ) from None


async def pack_disk(tree: Path, path: Path) -> Path:
    """Makes a filesystem that holds a folder's content, to be mounted read-only."""
    blocks, inodes = await asyncio.to_thread(_measure, tree)
    inodes += 1024
    blocks += blocks // 50 + inodes * _INODE // _BLOCK + 1024
    await run(
        *_MKE2FS,
        *("-O", f"{_FEATURES},{_FIXED_SIZE}"),
        *("-E", "num_backup_sb=0,root_owner=0:0", "-N", str(inodes)),
        *("-d", tree, path, str(blocks)),
    )
    return path


async def grow_disk(path: Path, size_mib: int) -> None:
    """Only for a disk that `pack_disk` made, and that no guest has written."""
    if path.stat().st_size < size_mib << 20:
        os.truncate(path, size_mib << 20)
        await run("resize2fs", "-f", path)


def _measure(tree: Path) -> tuple[int, int]:
    sizes = {}
    for folder, folders, files in os.walk(tree):
        for name in folders + files:
            status = os.lstat(os.path.join(folder, name))
            sizes[status.st_ino] = status.st_size
    return sum(size // _BLOCK + 1 for size in sizes.values()), len(sizes)
