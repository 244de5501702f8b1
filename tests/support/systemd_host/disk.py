"""The host's disk, as a user has it after `git clone`, and what is there beforehand.

The host has no network, and is about fifteen times slower than this machine. So it finds:

- Debian's packages, but for PostgreSQL, nftables and mmdebstrap, which apt gets from the disk;
- uv, and its cache of the locked packages;
- the guests' images, Firecracker, and the base template as a first snapshot would store it;
- a second clone for the cluster, in which install.sh has run, and an S3 server's program.
"""

import asyncio
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

from caisson_host.trial.certificates import Authority
from caisson_lib.base.home import DEFAULT_HOME
from caisson_lib.settings import load_settings
from caisson_vmm.images import Images
from caisson_vmm.images.agent import runtime_recipe
from caisson_vmm.images.cache import LAYOUT, Cache
from caisson_vmm.images.debian import Debian
from caisson_vmm.images.initrd import initrd_recipe
from caisson_vmm.images.kernel import package_recipe
from tests.support import seaweedfs
from tests.support.conda import conda_bin
from tests.support.emulated_host.binaries import firecracker_programs
from tests.support.emulated_host.tree import FIRECRACKER, store_images
from tests.support.installation import CACHE
from tests.support.systemd_host import system
from tests.support.systemd_host.stand_ins import HOSTS
from tests.support.systemd_host.system import CLUSTER_CLONE, USER

CLONE = Path("/home", USER, "caisson")
STAND_INS = Path("/srv/stand-ins")
IMAGES = Path(DEFAULT_HOME, "cache")
_INITRD = """\
busybox mount -t devtmpfs dev /dev
busybox mount -t ext4 -o noatime,nobarrier /dev/vda /root
busybox mount --move /dev /root/dev
exec busybox switch_root /root /sbin/init
"""
# With no dependencies it outlasts a shutdown, during which its port must still be read.
_SHELL_UNIT = f"""\
[Unit]
DefaultDependencies=no
IgnoreOnIsolate=yes
[Service]
Environment=HOME=/root
ExecStart=/usr/bin/python3 -I {CLUSTER_CLONE}/tests/support/systemd_host/shell_server.py
[Install]
WantedBy=sysinit.target
"""
_STAND_INS_UNIT = f"""\
[Service]
WorkingDirectory={CLUSTER_CLONE}
ExecStart=/usr/bin/python3 -m tests.support.systemd_host.stand_ins \\
    {STAND_INS}/server.pem {CLONE}/token.txt
[Install]
WantedBy=multi-user.target
"""
_FINISH = f"""
systemctl enable test-shell stand-ins
echo virtio_console > /etc/modules-load.d/test-shell.conf
python3 -m compileall -qq -x '/[.]|/tests/(?!support)' {CLONE} {CLUSTER_CLONE}
chown -R {USER}: {CLONE}
cp -a {CLUSTER_CLONE}/.tools {CLONE}
chmod 700 {DEFAULT_HOME}
"""


def make_disk(path):
    """Gives the kernel and the initrd that boot it."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        tree = Path(folder, "tree")
        boot = asyncio.run(_fill(tree))
        features = ["-O", "^has_journal,^metadata_csum,uninit_bg", "-b", "4096"]
        mke2fs = ["mke2fs", "-q", "-t", "ext4", *features, "-d", tree, path, "32G"]
        subprocess.run(mke2fs, check=True, stdout=subprocess.DEVNULL)
    return boot


async def _fill(tree):
    settings, cache = load_settings().vmm, Cache(CACHE)
    base, data = [await Images(CACHE, settings).build(name, print) for name in ("base", "data")]
    debian = Debian(cache.root / "debian", settings)
    package = await cache.obtain(package_recipe(debian), print)
    runtime = await cache.obtain(runtime_recipe(debian), print)
    recipe = initrd_recipe(debian, package, "systemd-host-initrd", ("virtio_blk", "ext4"), _INITRD)
    initrd = await cache.obtain(recipe, print)
    plain = await cache.obtain(system.debian_recipe(debian, package), print)
    await system.unpack(await cache.obtain(system.installed_recipe(plain), print), tree)

    for clone in (CLONE, CLUSTER_CLONE):
        system.copy_checkout(_within(tree, clone))
    _add_images(tree, {package, runtime, *vars(base).values(), data.template})
    store_images(tree, vars(base).values())
    _add_programs(tree)
    _add_stand_ins(tree)
    (tree / "etc/systemd/system/test-shell.service").write_text(_SHELL_UNIT)
    await system.run_in(tree, _FINISH)
    return base.kernel.path, initrd.path


def _within(tree, path):
    return tree / path.relative_to("/")


def _add_images(tree, images):
    for image in images:
        folder = _within(tree, IMAGES) / LAYOUT / image.path.parent.name
        folder.mkdir(parents=True)
        links = image.path.parent.glob("*.recipe")
        subprocess.run(["cp", "-a", image.path, *links, folder], check=True)


def _add_programs(tree):
    shutil.copy(conda_bin(seaweedfs.PACKAGE) / "weed", tree / "usr/local/bin")
    folder = _within(tree, FIRECRACKER)
    folder.mkdir()
    for name, content in firecracker_programs(CACHE).items():
        (folder / name).write_bytes(content)
        (folder / name).chmod(0o555)


def _add_stand_ins(tree):
    folder = _within(tree, STAND_INS)
    folder.mkdir()
    Authority(folder, "root").issue(HOSTS).rename(folder / "server.pem")
    (_within(tree, CLONE) / "token.txt").write_text(f"{secrets.token_hex(20)}\n")
    (tree / "etc/systemd/system/stand-ins.service").write_text(_STAND_INS_UNIT)
