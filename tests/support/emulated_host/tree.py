"""The emulated host's files: copies of this checkout, its Python, and the programs that it runs.

Everything there is about fifteen times slower, so what can be done beforehand is done here.
"""

import os
import pwd
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

from caisson_host.installation import postgres
from caisson_vmm.images.cache import LAYOUT
from caisson_vmm.images.firecracker import RELEASES
from caisson_vmm.store.manifests import IMAGE_PREFIX
from tests.support.emulated_host.binaries import firecracker_programs, programs_of_1_12
from tests.support.emulated_host.packages import installed_files
from tests.support.keys import STAND_IN_VERSION, FixedKeys, put_images
from tests.support.postgres import Postgres

CHECKOUT = Path(__file__).resolve().parents[3]
STORED_IMAGES = Path("/var/lib/stored-images")
FIRECRACKER = Path("/opt/firecracker")
_POSTGRES_DATA = "var/lib/empty-postgres"
# The data folder is the last argument. The product's own options made the original.
_INITDB = f"""#!/bin/bash -e
/usr/bin/cp -r /{_POSTGRES_DATA} "${{@: -1}}"
/usr/bin/chmod -R go= "${{@: -1}}"
"""
_SOURCES = ("bench", "client", "deploy", "guest", "host", "lib", "services", "tests")
_PACKAGES = (
    *("bash", "coreutils", "dash", "e2fsprogs", "findutils", "grep", "iproute2", "libc-bin"),
    "libseccomp2",
    *("libstdc++6", "mount", "netbase", "nftables", "procps", "python3", "tar", "util-linux"),
    "fuse3",
)
_UNUSED_PACKAGES = r"libllvm.*|libperl.*|locales.*|perl.*|systemd.*"
_UNUSED_IN_VENV = (
    *("bin/buf", "bin/ruff"),
    *(
        f"site-packages/{name}"
        for name in ("buf_bin", "grpc_tools", "mypy", "mypyc", "playwright", "rattler")
    ),
)
_TOP_LINKS = ("bin", "lib", "lib64", "sbin")


def fill(tree, cache, images):
    """`images` are the cached files that the tests use."""
    for name in _TOP_LINKS:
        (tree / "usr" / name).mkdir(parents=True)
        (tree / name).symlink_to(f"usr/{name}")
    for name in ("agent", "dev", "etc", "proc", "root", "run", "sys", "tmp", "var/tmp"):
        (tree / name).mkdir(parents=True)
    for name in ("tmp", "var/tmp"):
        (tree / name).chmod(0o1777)
    _compile()
    release = _add_database(tree)
    system = installed_files([*_PACKAGES, f"postgresql-{release}"], _UNUSED_PACKAGES)
    _copy(tree, system - {f"/{name}" for name in _TOP_LINKS}, "--no-recursion")
    (tree / f"usr/lib/postgresql/{release}/bin/initdb").write_text(_INITDB)
    _copy(tree, _python(), *(f"--exclude={name}" for name in _UNUSED_IN_VENV))
    _copy(tree, [CHECKOUT / name for name in (*_SOURCES, "pyproject.toml")])
    _copy(tree, ["/etc/ld.so.cache", "/etc/ssl/certs/ca-certificates.crt"])
    _copy(tree, [*cache.glob(f"{LAYOUT}/*/*.recipe"), *images], "--sparse")
    _add_firecracker(tree, cache)
    _add_identity(tree)


def store_images(tree, images):
    """Adds what a first snapshot would spend minutes putting in the store."""
    paths = {IMAGE_PREFIX + image.digest: image.path for image in images}
    key = FixedKeys(version=STAND_IN_VERSION).shared()
    put_images(tree / STORED_IMAGES.relative_to("/"), paths, key)


def _copy(tree, paths, *options):
    with subprocess.Popen(["tar", "-xC", tree], stdin=subprocess.PIPE) as extract:
        created = subprocess.run(
            ["tar", "-cC/", "--warning=no-file-changed", "--null", *options, "--files-from=-"],
            input=b"\0".join(os.fsencode(path).lstrip(b"/") for path in paths),
            stdout=extract.stdin,
        )
    # Status 1 is for a file that changed while it was read, as by another test's hard link.
    if extract.returncode or created.returncode > 1:
        raise SystemExit("The emulated host's files could not be copied.")


def _python():
    own = sysconfig.get_path("stdlib") if sys.base_prefix == "/usr" else sys.base_prefix
    return {own, os.path.realpath(own), sys.prefix}


def _compile():
    unused = "|".join(f"/{name}/" for name in _UNUSED_IN_VENV)
    folders = [sysconfig.get_path("purelib"), *(CHECKOUT / name for name in _SOURCES)]
    subprocess.run([sys.executable, "-m", "compileall", "-qq", "-x", unused, *folders])


def _add_database(tree):
    """Adds a data folder that `initdb` has been through, and gives its release."""
    with Postgres() as server:
        server.process.send_signal(signal.SIGINT)
        server.process.wait()
        data = server.home.state("postgres") / "data"
        shutil.copytree(data, tree / _POSTGRES_DATA)
        subprocess.run(["chmod", "-R", "a+rX", tree / _POSTGRES_DATA], check=True)
        return (data / "PG_VERSION").read_text().strip()


def _add_firecracker(tree, cache):
    """The programs to run on, and those that an earlier release of Caisson would have left."""
    folders = {
        FIRECRACKER: firecracker_programs(cache),
        RELEASES["1.12.1"].folder(cache / LAYOUT): programs_of_1_12(cache),
    }
    for path, programs in folders.items():
        folder = tree / path.relative_to("/")
        folder.mkdir(parents=True)
        for name, content in programs.items():
            (folder / name).write_bytes(content)
            (folder / name).chmod(0o555)


def _add_identity(tree):
    accounts = [pwd.getpwnam(name) for name in ("root", "nobody", postgres.ACCOUNT)]
    files = {
        "passwd": [f"{a.pw_name}:x:{a.pw_uid}:{a.pw_gid}::{a.pw_dir}:/bin/sh" for a in accounts],
        "group": [f"{a.pw_name}:x:{a.pw_gid}:" for a in accounts],
        "hosts": ["127.0.0.1 localhost emulated-host"],
        "resolv.conf": ["nameserver 127.0.0.1"],
    }
    for name, lines in files.items():
        (tree / "etc" / name).write_text("\n".join(lines) + "\n")
