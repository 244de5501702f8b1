"""A root folder of a service's own, in memory, in which the host's paths keep their names."""

import os
import shutil
import site
import stat
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

from caisson_lib.base.libc import checked, libc

_CLONE_NEWNS, _CLONE_NEWIPC = 0x20000, 0x8000000
_READ_ONLY, _NO_SUID, _NO_DEVICES, _REMOUNT, _BIND = 1, 2, 4, 32, 4096
_RECURSIVE, _PRIVATE = 1 << 14, 1 << 18
_SYS_PIVOT_ROOT, _DETACH = 155, 2
_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64")
# An installer gives all of a package one umask, so its first files stand for the rest.
_INSTALLED_DEPTH, _CHECKOUT_DEPTH = 2, 16


def _mount(source: object, target: Path, kind: str = "", flags: int = 0, data: str = "") -> None:
    names = os.fsencode(str(source)), bytes(target), kind.encode()
    checked(libc.mount(*names, flags, data.encode()), f"mounting {source}")


class View:
    """Made by root, with one thread and a umask of 022."""

    def __init__(self, scratch: Path) -> None:
        """`scratch` is an empty folder. Nothing that is mounted on it shows on the host."""
        checked(libc.unshare(_CLONE_NEWNS | _CLONE_NEWIPC), "unshare")
        _mount("/", Path("/"), flags=_RECURSIVE | _PRIVATE)
        _mount("tmpfs", scratch, "tmpfs", _NO_SUID | _NO_DEVICES, "mode=755")
        self.root = scratch / "root"
        # Whether the view has the host's own files below each.
        self._shared: dict[Path, bool] = {}
        _mount("proc", self.folder(Path("/proc")), "proc", _NO_SUID, "hidepid=invisible")
        self.folder(Path("/dev"))
        for device in map(Path, ("/dev/null", "/dev/urandom")):
            self._at(device).touch()
            _mount(device, self._at(device), flags=_BIND)

    def _at(self, path: Path) -> Path:
        return self.root / os.path.normpath(path).lstrip("/")

    def folder(self, path: Path) -> Path:
        """Makes it, with each folder that a `..` in it leaves."""
        for each in (*reversed(path.parents), path):
            self._at(each).mkdir(exist_ok=True)
        return self._at(path)

    def is_shared(self, path: Path) -> bool:
        path = Path(os.path.normpath(path))
        return next((self._shared[p] for p in (path, *path.parents) if p in self._shared), False)

    def share(self, path: Path, writable: bool = False) -> None:
        target = self.folder(path)
        _mount(path, target, flags=_BIND)
        flags = _REMOUNT | _BIND | _NO_SUID | _NO_DEVICES | (0 if writable else _READ_ONLY)
        _mount(path, target, flags=flags)
        self._shared[path] = True

    def hide(self, path: Path) -> None:
        if self.is_shared(path):
            _mount("tmpfs", self._at(path), "tmpfs", _NO_SUID | _NO_DEVICES, "mode=755")
            self._shared[path] = False

    def link(self, path: Path, target: Path) -> None:
        (self.folder(path.parent) / path.name).symlink_to(target)

    def add_code(self) -> None:
        """What a later import or a package's data may need. What only root can read is copied."""
        for path in filter(Path.is_dir, map(Path, _LIBRARIES)):
            self.share(path)
        copied: list[Path] = []
        for path, depth in sorted(_code_folders().items()):
            if any(path.is_relative_to(each) for each in copied):
                continue
            if not _is_readable(path, depth):
                self.hide(path)
                _copy_code(path, self.folder(path), _loaded_libraries())
                copied.append(path)
            elif not self.is_shared(path):
                self.share(path)

    def enter(self, directory: Path) -> None:
        self.folder(directory)
        os.chdir(self.root.parent)
        # An initramfs cannot be left. The host's mounts then stay, but out of reach all the same.
        if not libc.syscall(_SYS_PIVOT_ROOT, b".", b"."):
            checked(libc.umount2(b".", _DETACH), "leaving the host's mounts")
        # Below the namespace's own root, a process cannot make a user namespace.
        os.chroot(self.root.name)
        os.chdir(directory)


def _code_folders() -> dict[Path, int]:
    """Each with how deep to look for files that only root can read."""
    standard = Path(sysconfig.get_path("stdlib"))
    installed = [standard, standard / "lib-dynload", *map(Path, site.getsitepackages())]
    folders = {path: _INSTALLED_DEPTH for path in installed if path.is_dir()}
    if not standard.is_relative_to("/usr"):
        # A Python that is not the system's has its own shared libraries there.
        folders[standard.parent] = 1
    for name, module in list(sys.modules.items()):
        if "." not in name and (file := vars(module).get("__file__")):
            package = Path(os.path.abspath(file)).parent
            if package.name == name and package.parent not in folders:
                folders[package] = _CHECKOUT_DEPTH
    return folders


def _is_readable(path: Path, depth: int) -> bool:
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return True
    if not stat.S_ISDIR(mode):
        return bool(mode & stat.S_IROTH)
    inner = (path / name for name in (os.listdir(path) if depth else ()) if _is_code(name))
    return mode & 0o5 == 0o5 and all(_is_readable(each, depth - 1) for each in inner)


def _is_code(name: str) -> bool:
    return name != "__pycache__" and not name.startswith(".")


def _loaded_libraries() -> set[str]:
    lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    return {line[line.index("/") :] for line in lines if "/" in line}


def _copy_code(source: Path, target: Path, loaded: set[str]) -> None:
    for path in source.iterdir():
        if not _is_code(path.name) or path.suffix == ".a":
            continue
        if path.is_symlink() and "/" not in os.readlink(path):
            (target / path.name).symlink_to(os.readlink(path))
        elif path.is_dir():
            (target / path.name).mkdir(exist_ok=True)
            _copy_code(path, target / path.name, loaded)
        elif str(path) not in loaded:
            with suppress(FileNotFoundError):
                shutil.copyfile(path, target / path.name)
