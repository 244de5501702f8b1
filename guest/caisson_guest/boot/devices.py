"""What udev does in a Debian VM: modules load on demand, and devices have their usual modes."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from caisson_guest.model import paths

_TTY, _DISK = 5, 6
# The mode and group of each, where they are not 600 and root's. From systemd's default udev rules.
_ACCESS = {
    "fuse": (0o666, 0),
    "net/tun": (0o666, 0),
    "vfio/vfio": (0o666, 0),
    "loop-control": (0o660, _DISK),
    "btrfs-control": (0o660, _DISK),
    "vd?": (0o660, _DISK),
    "ptmx": (0o666, _TTY),
    "tty": (0o666, _TTY),
}


def prepare() -> None:
    Path("/proc/sys/kernel/modprobe").write_text(f"{paths.AGENT}/{paths.LOAD_MODULE}")
    _make_static_nodes()
    for pattern, (mode, group) in _ACCESS.items():
        for path in Path("/dev").glob(pattern):
            os.chown(path, 0, group)
            path.chmod(mode)


def _make_static_nodes() -> None:
    """Opening one of these is what loads its module. Each line is like `tun net/tun c10:200`."""
    listing = Path(paths.AGENT, "lib/modules", os.uname().release, "modules.devname")
    for line in listing.read_text().splitlines():
        if line.startswith("#"):
            continue
        _, name, device = line.split()
        kind = stat.S_IFCHR if device[0] == "c" else stat.S_IFBLK
        path = Path("/dev", name)
        path.parent.mkdir(exist_ok=True)
        with suppress(FileExistsError):
            os.mknod(path, kind | 0o600, os.makedev(*map(int, device[1:].split(":"))))
