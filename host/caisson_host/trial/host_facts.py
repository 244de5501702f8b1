"""What a bug report needs to say about the host."""

import os
import platform
import subprocess
from importlib.metadata import version
from pathlib import Path

from caisson_host.services.vmm import PINNED, choose_driver, host_cpu
from caisson_lib.settings import Settings, SettingsError
from caisson_lib.settings.vmm import VmmSettings

_FLAGS = ("vmx", "svm", "hypervisor", "user_shstk", "ibt", "nonstop_tsc")


def host_facts(settings: Settings) -> dict[str, str]:
    cpu = host_cpu()
    flags = [flag for flag in _FLAGS if flag in cpu.get("flags", "").split()]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / (1 << 30)
    unified = Path("/sys/fs/cgroup/cgroup.controllers").exists()
    return {
        "caisson": f"{version('caisson')}, on Python {platform.python_version()}",
        "system": _system() + ", with systemd" * Path("/run/systemd/system").exists(),
        "host kernel": f"{platform.release()} {platform.machine()}",
        "cpu": f"{os.cpu_count()} of {cpu.get('model name', 'unknown')} ({' '.join(flags)})",
        "memory": f"{memory:.1f} GiB",
        "driver": _driver(settings.vmm),
        "cgroups": "v2" if unified else "v1",
        "file system": _file_system(settings.home.path),
    }


def _system() -> str:
    try:
        return platform.freedesktop_os_release()["PRETTY_NAME"]
    except OSError:
        return "unknown"


def _file_system(path: Path) -> str:
    """Only the options that all file systems have, since another's may name an account."""
    nearest = next(each for each in (path, *path.parents) if os.path.exists(each))
    found = _lines("findmnt", "--noheadings", "--output=FSTYPE,VFS-OPTIONS", "--target", nearest)
    # Of mounts on one point, the last is on top.
    return " ".join(found[-1].split())


def _driver(settings: VmmSettings) -> str:
    try:
        choice = choose_driver(settings)
    except SettingsError:
        return f"{settings.driver}, which cannot run here"
    if choice.driver == "qemu":
        release = _lines("qemu-system-x86_64", "--version")[0]
    elif settings.firecracker_dir:
        release = _lines(settings.firecracker_dir / "firecracker", "--version")[0]
        release += ", from vmm.firecracker_dir"
    else:
        release = f"Firecracker v{PINNED.version}"
    return f"{choice.driver}{' without KVM' * choice.emulated}: {release}"


def _lines(*command: str | Path) -> list[str]:
    try:
        output = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).stdout
    except OSError:
        output = b""
    return output.decode(errors="replace").splitlines() or ["unknown"]
