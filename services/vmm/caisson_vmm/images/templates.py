"""The built-in templates: Debian systems, each as one read-only disk."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from caisson_guest import interpreter
from caisson_proto.api.v1.process_pb2 import Command
from caisson_proto.vmm.v1.storage_pb2 import Startup
from caisson_vmm.images import docker
from caisson_vmm.images.cache import Recipe
from caisson_vmm.images.debian import SUITE, Debian
from caisson_vmm.images.disks import pack_disk
from caisson_vmm.images.programs import Progress, run


@dataclass(frozen=True)
class _Disk:
    name: str
    packages: tuple[str, ...]
    # Runs as root in the new system, once the packages are in.
    script: str


@dataclass(frozen=True)
class _Template:
    description: str
    disk: _Disk
    startup: Startup = field(default_factory=Startup)


_BASE_PACKAGES = (
    *("python3", "python3-pip", "python3-venv", "python-is-python3"),
    *("ca-certificates", "curl", "git", "iproute2", "kmod", "less", "mount", "netbase"),
    *("passwd", "procps", "sudo", "tzdata", "unzip", "xz-utils"),
    *("adduser", "bzip2", "file", "fuse3", "gpg", "jq", "netcat-openbsd", "openssh-client"),
    *("patch", "psmisc", "rsync", "wget", "zip", "zstd"),
)
_BASE_SCRIPT = """
useradd --uid 1000 --user-group --create-home --shell /bin/bash user
printf '%s\\n' 'Defaults !fqdn' 'user ALL=(ALL:ALL) NOPASSWD: ALL' > /etc/sudoers.d/user
chmod 440 /etc/sudoers.d/user
# A login shell adds this folder, where pip puts a user's programs, to PATH only if it exists.
runuser -u user -- mkdir -p /home/user/.local/bin

# The system is the user's to change, so pip may install outside a virtual environment.
printf '%s\\n' '[global]' 'break-system-packages = true' 'root-user-action = ignore' \\
    'disable-pip-version-check = true' > /etc/pip.conf
"""
_DATA_SCRIPT = """
# matplotlib lists the fonts on first use, for each user.
python3 -c 'import matplotlib.pyplot, pandas'
runuser -u user -- env HOME=/home/user python3 -c 'import matplotlib.pyplot'
"""
_BROWSER_SCRIPT = """
# The name that scripts and libraries look for.
ln -s /usr/bin/chromium-headless-shell /usr/local/bin/chromium
"""
_DEV_PACKAGES = (
    *("nodejs", "npm", "gcc", "g++", "libc6-dev", "make", "pkgconf", "python3-dev"),
    *("nano", "ripgrep", "tmux", "vim-tiny"),
)
_DEV_SCRIPT = """
# So that `npm install --global` needs no sudo.
install -d -g user -m 775 /usr/local/bin /usr/local/lib/node_modules /usr/local/share/man
"""
# The installer copies in the host's name, resolver and mirrors.
_REMOVE_HOST_FILES = f"""
echo sandbox > /etc/hostname
rm -f /etc/resolv.conf /etc/machine-id /etc/apt/sources.list /etc/apt/sources.list.d/*
: > /etc/resolv.conf
printf '%s\\n' '127.0.0.1 localhost' '::1 localhost' > /etc/hosts
source='Types: deb\\nURIs: http://deb.debian.org/%s\\nSuites: %s\\nComponents: main\\n'
source="${{source}}Signed-By: /usr/share/keyrings/debian-archive-keyring.gpg\\n\\n"
printf "$source" debian '{SUITE} {SUITE}-updates' debian-security {SUITE}-security \\
    > /etc/apt/sources.list.d/debian.sources
find /var/log /var/cache/apt /var/lib/apt/lists -type f -delete
"""
_BASE = _Disk("base", _BASE_PACKAGES, _BASE_SCRIPT)
_DATA = _Disk(
    "data",
    (*_BASE_PACKAGES, "python3-matplotlib", "python3-pandas", "python3-ipykernel"),
    _BASE_SCRIPT + _DATA_SCRIPT,
)
_BROWSER = _Disk(
    "browser",
    (*_BASE_PACKAGES, "chromium-headless-shell", "fonts-liberation", "fonts-noto-color-emoji"),
    _BASE_SCRIPT + _BROWSER_SCRIPT,
)
_DEV = _Disk("dev", (*_BASE_PACKAGES, *_DEV_PACKAGES), _BASE_SCRIPT + _DEV_SCRIPT)
_DOCKER = _Disk("docker", (*_BASE_PACKAGES, *docker.PACKAGES), _BASE_SCRIPT + docker.SCRIPT)
_BUILT_IN = {
    "base": _Template("Debian 13 with Python, pip, git, curl and sudo", _BASE),
    "data": _Template("The base template with pandas and matplotlib", _DATA),
    "code-interpreter-v1": _Template(
        "The data template with a Jupyter kernel that is already running",
        _DATA,
        Startup(
            start=Command(argv=interpreter.ARGV, user="root"),
            ready=Command(argv=["test", "-e", interpreter.READY], user="root"),
        ),
    ),
    "browser": _Template("The base template with headless Chromium", _BROWSER),
    "dev": _Template("The base template with Node, npm, a C compiler, make and editors", _DEV),
    "docker": _Template(
        "The base template with Docker already running, Buildx and Compose", _DOCKER, docker.STARTUP
    ),
}
TEMPLATES: Mapping[str, str] = {name: each.description for name, each in _BUILT_IN.items()}


def startup_of(name: str) -> Startup:
    return _BUILT_IN[name].startup


def template_recipe(name: str, debian: Debian) -> Recipe:
    disk = _BUILT_IN[name].disk
    script = f"umask 022\n{disk.script}{_REMOVE_HOST_FILES}"

    async def make(work: Path, progress: Progress) -> Path:
        tree = work / "tree"
        await debian.install(disk.packages, tree, progress)
        progress("Configuring the system")
        await run("chroot", tree, "sh", "-ec", script, env={"HOME": "/root"})
        progress("Writing the disk")
        return await pack_disk(tree, work / "template")

    inputs = [1, SUITE, disk.packages, script]
    return Recipe(f"template-{disk.name}", f"the template {disk.name}", inputs, make)
