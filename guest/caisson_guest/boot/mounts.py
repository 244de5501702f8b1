"""The root file system: the template, with the sandbox's own disk laid over it."""

import os
from contextlib import suppress

from caisson_guest.boot import disk_folder
from caisson_guest.model import paths
from caisson_guest.system import disk, linux
from caisson_guest.system.linux import MS_NOATIME, MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_RDONLY

_TEMPLATE_DRIVE = "vdb"
_STAGE = "/mnt"
_DISK_FOLDER = "disk/folder"
_PLAIN = MS_NOSUID | MS_NODEV | MS_NOEXEC
_SYSTEM_MOUNTS = (
    ("/proc", "proc", _PLAIN, ""),
    ("/sys", "sysfs", _PLAIN, ""),
    # Each command's start moves the agent between cgroups, which otherwise waits for RCU.
    ("/sys/fs/cgroup", "cgroup2", _PLAIN, "favordynmods"),
    ("/dev", "devtmpfs", MS_NOSUID, "mode=755"),
    ("/dev/pts", "devpts", MS_NOSUID | MS_NOEXEC, "gid=5,mode=620,ptmxmode=666"),
    ("/dev/mqueue", "mqueue", _PLAIN, ""),
    # Together these stay below the commands' memory limit, as killing a process does not free them.
    ("/dev/shm", "tmpfs", MS_NOSUID | MS_NODEV, "mode=1777,size=40%"),
    ("/run", "tmpfs", MS_NOSUID | MS_NODEV, "mode=755,size=10%"),
)
_LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
    # fusermount cannot unmount without it.
    "/etc/mtab": "../proc/self/mounts",
}


def enter_root() -> None:
    os.umask(0o022)
    root = _assemble()
    kept = _clone_kept_mounts()
    # A pivot, since the kernel refuses user namespaces to a process under chroot.
    linux.pivot_root(root)
    for path, kind, flags, options in _SYSTEM_MOUNTS:
        _mount(kind, path, kind, flags, options)
    for path, target in _LINKS.items():
        with suppress(OSError):
            os.symlink(target, path)
    for path in ("/tmp", "/run/lock"):
        with suppress(OSError):
            os.mkdir(path)
            os.chmod(path, 0o1777)
    for path, clone in kept.items():
        # A used disk may have no room for the mount point, and must boot all the same.
        with suppress(OSError):
            os.makedirs(path, exist_ok=True)
        with suppress(OSError):
            linux.attach_mount(clone, path)
    # As systemd leaves them, and as container runtimes expect.
    linux.mount("none", "/", "none", linux.MS_SHARED | linux.MS_REC)


def _clone_kept_mounts() -> dict[str, int]:
    """What stays in reach of the agent's disk and the writable one, by its path in the sandbox."""
    modules = f"/lib/modules/{os.uname().release}"
    sources = {paths.AGENT: "/", modules: modules}
    if disk_folder.prepare(f"{_STAGE}/{_DISK_FOLDER}", f"{_STAGE}/template{paths.DISK}"):
        sources[paths.DISK] = f"{_STAGE}/{_DISK_FOLDER}"
    return {path: linux.clone_mount(source) for path, source in sources.items()}


def _assemble() -> str:
    """The writable disk's layout is a stored format: `upper`, `work` and `folder` must stay."""
    linux.mount("tmpfs", _STAGE, "tmpfs")
    os.chdir(_STAGE)
    _mount("devtmpfs", "dev", "devtmpfs")
    _mount(f"dev/{_TEMPLATE_DRIVE}", "template", "ext4", MS_RDONLY)
    _mount(f"dev/{disk.DRIVE}", "disk", "ext4", MS_NOATIME, "noinit_itable")
    disk.keep("disk")
    for folder in ("disk/upper", "disk/work"):
        os.makedirs(folder, exist_ok=True)
    # redirect_dir lets a folder of the template be renamed.
    layers = "lowerdir=template,upperdir=disk/upper,workdir=disk/work,redirect_dir=on"
    _mount("overlay", "root", "overlay", MS_NOATIME, layers)
    return f"{_STAGE}/root"


def _mount(source: str, path: str, kind: str, flags: int = 0, options: str = "") -> None:
    os.makedirs(path, exist_ok=True)
    linux.mount(source, path, kind, flags, options)
