"""What a host needs to run Caisson. `caisson doctor` lists it, and `caisson up` checks it."""

import ctypes
import os
import platform
import pwd
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from caisson_host.installation import postgres
from caisson_host.model.findings import Finding, check
from caisson_host.services import netgw
from caisson_host.services.vmm import (
    KEYRING,
    choose_driver,
    starts_wait_for_rcu,
    try_cgroups,
    try_fuse,
)
from caisson_lib.settings import Settings, SettingsError

EMULATION_WARNING = (
    "VMs run under software emulation, which is slow and is not a supported security boundary. "
    "Use a host with KVM for untrusted code."
)
# Each program, and the Debian or Ubuntu package that has it.
_PROGRAMS = {
    "mke2fs": "e2fsprogs",
    "mount": "mount",
    "setpriv": "util-linux",
    "unshare": "util-linux",
}
_QEMU_PROGRAMS = {"qemu-system-x86_64": "qemu-system-x86"}
_BUILD_PROGRAMS = {"mmdebstrap": "mmdebstrap", "apt-get": "apt", "dpkg-deb": "dpkg"}
_LOW_DISK_BYTES = 5 << 30


def _program(name: str, package: str) -> Finding:
    path = shutil.which(name)
    return check(name, path, path or "", "is not installed", f"Run `apt-get install {package}`.")


def _kernel() -> Iterator[Finding]:
    machine = f"{platform.system()} {platform.machine()}"
    fix = "Run the services on such a host, and point CAISSON_URL at it."
    yield check("system", machine == "Linux x86_64", machine, "is not Linux x86_64", fix)
    is_root = os.geteuid() == 0
    yield check("user", is_root, "root", "is not root", "Run it with sudo.")
    yield check(
        "/dev/net/tun",
        Path("/dev/net/tun").is_char_device(),
        "present",
        "is missing",
        "Run `modprobe tun`, or pass the device to this container.",
    )
    yield _cgroups()
    if is_root and shutil.which("unshare") and shutil.which("mount"):
        yield _namespaces()
    if is_root:
        yield _fuse()


def _cgroups() -> Finding:
    if not any(Path("/sys/fs/cgroup", name).exists() for name in ("cgroup.controllers", "memory")):
        return Finding("cgroups", "failed", "are not mounted", "Mount them at /sys/fs/cgroup.")
    if os.geteuid() != 0:
        return Finding("cgroups", "ok", "mounted")
    try:
        try_cgroups()
    except OSError as error:
        fix = "They must be writable, with memory, cpu and pids. A container must be privileged."
        return Finding("cgroups", "failed", f"cannot limit a VM: {error}", fix)
    if starts_wait_for_rcu():
        fix = "Run `mount -o remount,favordynmods /sys/fs/cgroup` at each boot."
        return Finding("cgroups", "warning", "make each start of a VM wait for the kernel", fix)
    return Finding("cgroups", "ok", "can limit a VM")


def _namespace_problem() -> str:
    """AppArmor can let `unshare` work and deny its children the mounts of PostgreSQL and builds."""
    unshare = ["unshare", "--mount", "--net", "--ipc", "--uts", "--pid", "--mount-proc", "--fork"]
    mounts = "mount --no-mtab -t tmpfs tmpfs /run && mount --no-mtab --bind /run /run"
    done = subprocess.run(
        [*unshare, "/bin/sh", "-c", mounts], stdin=subprocess.DEVNULL, capture_output=True
    )
    if not done.returncode:
        return ""
    said = done.stderr.decode(errors="replace").strip().partition("\n")[0]
    return said.removesuffix(".") or f"unshare ended with status {done.returncode}"


def _namespaces() -> Finding:
    problem = _namespace_problem()
    fix = (
        "Run Caisson on the host itself, or in a privileged container. If AppArmor confines "
        "`unshare` (see `aa-status`), disable its profile unshare-userns-restrict."
    )
    found = "can be made, and mounted in"
    return check("namespaces", not problem, found, f"cannot be used: {problem}", fix)


def _fuse() -> Finding:
    try:
        try_fuse()
    except OSError as error:
        fix = (
            "Run `apt-get install fuse3` and `modprobe fuse`, on Linux 5.15 or later. "
            "A container must be privileged."
        )
        return Finding("fuse", "failed", f"cannot serve a VM's files: {error}", fix)
    return Finding("fuse", "ok", "can serve a VM's files")


def _nftables() -> Finding:
    try:
        ctypes.CDLL("libnftables.so.1")
    except OSError:
        return Finding("nftables", "failed", "is not installed", "Run `apt-get install nftables`.")
    if os.geteuid() != 0:
        return Finding("nftables", "ok", "libnftables.so.1")
    problem = netgw.network_problem()
    fix = (
        "The kernel needs the modules tun, nf_tables, nft_tproxy, nft_reject_inet, nft_limit, "
        "nft_log and nfnetlink_log. If it was upgraded since the boot, reboot."
    )
    found = "a sandbox's rules load"
    return check("nftables", not problem, found, f"cannot guard a sandbox: {problem}", fix)


def _database(settings: Settings) -> Finding:
    if settings.database_url.get_secret_value():
        return Finding("postgres", "ok", "not needed, as database_url is set")
    try:
        folder = postgres.programs(settings.home)
        pwd.getpwnam(postgres.ACCOUNT)
    except postgres.PostgresMissingError as error:
        return Finding("postgres", "failed", "is missing", str(error))
    except KeyError:
        fix = "Run `apt-get install --reinstall postgresql-common`."
        return Finding("postgres", "failed", f"has no account named {postgres.ACCOUNT}", fix)
    return Finding("postgres", "ok", str(folder))


def _driver(settings: Settings) -> Iterator[Finding]:
    try:
        choice = choose_driver(settings.vmm)
    except SettingsError as error:
        yield Finding("driver", "failed", "cannot run here", str(error))
        return
    detail = f"{choice.driver} ({choice.reason})"
    if choice.emulated:
        yield Finding("driver", "warning", detail, EMULATION_WARNING)
    else:
        yield Finding("driver", "ok", detail)
    if choice.driver == "qemu":
        yield from (_program(*pair) for pair in _QEMU_PROGRAMS.items())
    else:
        # The jailer puts a copy of Firecracker, and its devices, under the data directory.
        flags = os.statvfs(_nearest_existing(settings.home.path)).f_flag
        yield check(
            "jails",
            not flags & (os.ST_NODEV | os.ST_NOEXEC),
            "can hold programs and devices",
            f"cannot be made in {settings.home.path}, which is mounted nodev or noexec",
            "Remount it without those options, or move CAISSON_HOME.",
        )


def _nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.exists(each))


def _builds() -> Iterator[Finding]:
    """Only warnings, since images that are in the cache need none of this."""
    fix = "Run `apt-get install debian-archive-keyring`."
    keyring = check("keyring", KEYRING.exists(), str(KEYRING), "is not installed", fix)
    for finding in (*(_program(*pair) for pair in _BUILD_PROGRAMS.items()), keyring):
        if finding.status == "failed":
            detail = f"{finding.detail}, so no template can be built"
            finding = Finding(finding.name, "warning", detail, finding.fix)
        yield finding


def _disk(settings: Settings) -> Finding:
    home = settings.home.path
    nearest = _nearest_existing(home)
    if not nearest.is_dir():
        return Finding("disk", "failed", f"{nearest} is no folder", "Change CAISSON_HOME.")
    free = shutil.disk_usage(nearest).free
    detail = f"{free / (1 << 30):.1f} GiB free for {home}"
    if free < _LOW_DISK_BYTES:
        return Finding("disk", "warning", detail, "Free some space, or move CAISSON_HOME.")
    return Finding("disk", "ok", detail)


def requirements(settings: Settings) -> Iterator[Finding]:
    yield from _kernel()
    yield from _driver(settings)
    yield from (_program(*pair) for pair in _PROGRAMS.items())
    yield from _builds()
    yield _nftables()
    if not settings.cluster.enabled:
        yield _database(settings)
    yield _disk(settings)


def unmet_requirements(settings: Settings) -> list[str]:
    failed = (finding for finding in requirements(settings) if finding.status == "failed")
    return [f"{finding.name}: {finding.detail}. {finding.fix}" for finding in failed]
