"""The initrd: loads the drivers that Debian builds as modules, then hands over to the agent."""

import asyncio
import lzma
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from caisson_vmm.images.cache import Image, Recipe
from caisson_vmm.images.debian import Debian
from caisson_vmm.images.kernel import unpack_modules
from caisson_vmm.images.programs import Progress, run
from caisson_vmm.model.errors import BuildError

_MODULES = ("virtio_mmio", "virtio_blk", "virtio_net", "ext4", "overlay", "tcp_diag")
_INIT = """\
busybox mount -t devtmpfs dev /dev
busybox mount -t ext4 -o ro /dev/vda /root
busybox umount /dev
exec busybox switch_root /root /usr/bin/python3 -m caisson_guest
"""


def load_order(wanted: Iterable[str], needs: Callable[[str], Iterable[str]]) -> list[str]:
    """Lists each module once, after all that it needs."""
    order: list[str] = []

    def visit(name: str) -> None:
        if name not in order:
            for needed in needs(name):
                visit(needed)
            order.append(name)

    for name in wanted:
        visit(name)
    return order


def initrd_recipe(
    debian: Debian,
    package: Image,
    name: str = "initrd",
    modules: Sequence[str] = _MODULES,
    script: str = _INIT,
) -> Recipe:
    """An initrd that loads some modules and then runs a script, with busybox."""

    async def make(work: Path, progress: Progress) -> Path:
        await debian.unpack(["busybox-static"], work / "busybox", progress)
        source = await unpack_modules(package, work)
        tree = work / "tree"
        for folder in ("bin", "dev", "modules", "root"):
            (tree / folder).mkdir(parents=True)
        (work / "busybox/usr/bin/busybox").rename(tree / "bin/busybox")
        order = await asyncio.to_thread(_copy_modules, source, modules, tree / "modules")
        loading = "".join(f"busybox insmod /modules/{module}.ko\n" for module in order)
        (tree / "init").write_text(f"#!/bin/busybox sh\nset -e\n{loading}{script}")
        (tree / "init").chmod(0o755)
        await run("sh", "-c", "find . | bin/busybox cpio -o -H newc > ../initrd", cwd=tree)
        return work / "initrd"

    return Recipe(name, f"the {name}", [1, package.digest, modules, script], make)


def _module_name(path: str) -> str:
    return Path(path).name.partition(".")[0].replace("-", "_")


def _copy_modules(source: Path, wanted: Sequence[str], target: Path) -> list[str]:
    built_in = {_module_name(line) for line in (source / "modules.builtin").read_text().split()}
    files = {_module_name(path.name): path for path in source.rglob("*.ko.xz")}

    def copy_and_read_needs(name: str) -> list[str]:
        if name not in files:
            raise BuildError(f"Debian's kernel {source.name} has no module {name}.")
        content = lzma.decompress(files[name].read_bytes())
        (target / f"{name}.ko").write_bytes(content)
        needs = re.search(rb"\0depends=([\w,-]+)\0", content)
        return [_module_name(need) for need in needs[1].decode().split(",")] if needs else []

    return load_order((name for name in wanted if name not in built_in), copy_and_read_needs)
