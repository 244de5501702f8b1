"""The agent's disk: a Python of its own, so that the agent asks nothing of a template.

It also has the kernel's modules and the programs that load them, so that any template gets those.

The runtime is a recipe apart, which makes a change to the agent quick to build.
"""

import ast
import asyncio
import hashlib
import shutil
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path

import caisson_guest
import caisson_proto
from caisson_guest.model import paths
from caisson_vmm.images.cache import Image, Recipe
from caisson_vmm.images.debian import SUITE, Debian
from caisson_vmm.images.disks import pack_disk
from caisson_vmm.images.kernel import unpack_modules
from caisson_vmm.images.programs import Progress, run

_PYTHON = "python3.13"
_PACKAGES = (
    *(f"{_PYTHON}-minimal", f"lib{_PYTHON}-minimal", f"lib{_PYTHON}-stdlib"),
    *("libc6", "libexpat1", "libffi8", "libgcc-s1", "libssl3t64", "libstdc++6", "libuuid1"),
    *("libbz2-1.0", "liblzma5", "libzstd1", "zlib1g"),
    *("busybox-static", "kmod", "libkmod2"),
    *("coreutils", "libacl1", "libattr1", "libpcre2-8-0", "libselinux1"),
)
_PROGRAMS = (_PYTHON, "busybox", "cp", "kmod")
_UNUSED = ("usr/share", "usr/lib/x86_64-linux-gnu/gconv", f"usr/lib/{_PYTHON}/pydoc_data")
_MOUNT_POINTS = ("dev", "mnt", "proc", "run", "sys", "tmp")
_LIBRARY = f"usr/lib/{_PYTHON}"
# The kernel runs this under the sandbox's root, which may have no shell and another C library.
_LOAD_MODULE = f"""\
#!{paths.AGENT}/usr/bin/busybox sh
libraries={paths.AGENT}/usr/lib/x86_64-linux-gnu
exec $libraries/ld-linux-x86-64.so.2 --library-path $libraries --argv0 modprobe \\
    {paths.AGENT}/usr/bin/kmod --dirname {paths.AGENT} "$@"
"""


def runtime_recipe(debian: Debian) -> Recipe:
    """A tar file of Python and protobuf. The host's protobuf has a stable-ABI extension."""
    protobuf = metadata.distribution("protobuf")

    def arrange(tree: Path) -> None:
        for name in _UNUSED:
            shutil.rmtree(tree / name, ignore_errors=True)
        for program in (tree / "usr/bin").iterdir():
            if program.name not in _PROGRAMS:
                program.unlink()
        (tree / paths.LOAD_MODULE).write_text(_LOAD_MODULE)
        (tree / paths.LOAD_MODULE).chmod(0o755)
        for name in _MOUNT_POINTS:
            (tree / name).mkdir()
        for name in ("bin", "lib", "lib64"):
            (tree / name).symlink_to(f"usr/{name}")
        (tree / "usr/bin/python3").symlink_to(_PYTHON)
        (tree / _LIBRARY / "sitecustomize.py").unlink(missing_ok=True)
        files = (file for file in protobuf.files or () if file.suffix in (".py", ".so"))
        _add_to_library(tree, {str(file): file.read_binary() for file in files})

    async def make(work: Path, progress: Progress) -> Path:
        tree = work / "tree"
        await debian.unpack(_PACKAGES, tree, progress)
        await asyncio.to_thread(arrange, tree)
        await _compile(tree, [""])
        await run("tar", "-cf", work / "runtime.tar", "-C", tree, ".")
        return work / "runtime.tar"

    inputs = [
        1,
        SUITE,
        _PACKAGES,
        _PROGRAMS,
        _LOAD_MODULE,
        _UNUSED,
        _MOUNT_POINTS,
        protobuf.version,
    ]
    return Recipe("agent-runtime", "the agent's Python", inputs, make)


def agent_recipe(runtime: Image, kernel_package: Image, sources: Mapping[str, bytes]) -> Recipe:
    async def make(work: Path, _: Progress) -> Path:
        tree = work / "tree"
        tree.mkdir()
        await run("tar", "-xf", runtime.path, "-C", tree)
        modules = await unpack_modules(kernel_package, tree)
        await run("chroot", tree, "/usr/sbin/depmod", modules.name)
        await asyncio.to_thread(_add_to_library, tree, sources)
        await _compile(tree, sorted({Path(name).parts[0] for name in sources}))
        return await pack_disk(tree, work / "agent")

    digests = {name: hashlib.sha256(content).hexdigest() for name, content in sources.items()}
    inputs = [1, runtime.digest, kernel_package.digest, digests]
    return Recipe("agent", "the agent's disk", inputs, make)


def agent_sources(
    agent: Path = Path(caisson_guest.__file__).parent,
    stubs: Path = Path(caisson_proto.__file__).parent,
) -> dict[str, bytes]:
    """The agent's files, and those stubs that it imports, directly or not, by relative path."""
    sources = {
        str(path.relative_to(agent.parent)): path.read_bytes() for path in agent.rglob("*.py")
    }
    unread = list(sources.values())
    while unread:
        for module in _imports(unread.pop(), stubs.name):
            for name in (f"{module}.py", f"{module}/__init__.py"):
                if name not in sources and (stubs.parent / name).is_file():
                    sources[name] = (stubs.parent / name).read_bytes()
                    unread.append(sources[name])
    return sources


def _imports(source: bytes, package: str) -> Iterator[str]:
    """What a file may import from a package, with the packages on the way, as paths."""
    if package.encode() not in source:
        return
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                parts = f"{prefix}{alias.name}".split(".")
                if parts[0] == package:
                    yield from ("/".join(parts[: end + 1]) for end in range(len(parts)))


def _add_to_library(tree: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        path = tree / _LIBRARY / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


async def _compile(tree: Path, folders: list[str]) -> None:
    # The disk never changes, so an import need not compare the bytecode with its source.
    await run(
        *("chroot", tree, "/usr/bin/python3", "-B", "-m", "compileall"),
        *("-q", "--invalidation-mode=unchecked-hash"),
        *(f"/{_LIBRARY}/{folder}" for folder in folders),
    )
