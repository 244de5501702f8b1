"""Layers that the kernel made, written over their base, against what the kernel shows of them."""

import os
import random
import shutil
import stat
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from caisson_vmm.builds.in_guest import entries, overlay
from tests.support.size import only_full


def change(root, chance, times):
    def place():
        folders = [root, *(x for x in sorted(root.rglob("*")) if entries.is_real_folder(x))]
        return chance.choice(folders) / chance.choice("abc")

    def renew(path):
        entries.remove(path)
        return path

    actions = [
        lambda: place().mkdir(),
        lambda: place().mkdir(),
        lambda: renew(place()).mkdir(),
        lambda: renew(place()).write_bytes(chance.randbytes(9)),
        lambda: renew(place()).symlink_to("nowhere"),
        lambda: renew(place()),
        lambda: os.link(place(), place(), follow_symlinks=False),
        lambda: os.lchown(place(), chance.randrange(3), 0),
        lambda: shutil.move(place(), place()),
        lambda: os.setxattr(place(), "user.note", chance.randbytes(2), follow_symlinks=False),
        lambda: os.removexattr(place(), "user.note", follow_symlinks=False),
    ]
    for _ in range(times):
        with suppress(OSError):
            chance.choice(actions)()


def described(root):
    found, names = {}, {}
    for path in sorted(root.rglob("*")):
        status, name = path.lstat(), str(path.relative_to(root))
        found[name] = (
            (status.st_mode, status.st_uid, status.st_mtime_ns),
            stat.S_ISREG(status.st_mode) and path.read_bytes(),
            {x: os.getxattr(path, x) for x in os.listxattr(path, follow_symlinks=False)},
            stat.S_ISDIR(status.st_mode) or names.setdefault((status.st_dev, status.st_ino), name),
        )
    return found


def compare(folder, seed):
    """Gives the number of the base's files that were left alone."""
    chance = random.Random(seed)
    names = ("disk", "stranger", "one", "two", "work", "joined")
    disk, stranger, one, two, work, joined = (folder / f"{seed}-{name}" for name in names)
    for each in (disk, stranger, one, two, work, joined):
        each.mkdir()
    change(disk, chance, 80)
    change(stranger, chance, 20)
    layers = [str(disk)]
    for upper in (one, two):
        options = f"lowerdir={':'.join(layers)},upperdir={upper},workdir={work},index=off"
        options += ",redirect_dir=off,metacopy=off"
        subprocess.run(["mount", "-t", "overlay", "-o", options, "overlay", joined], check=True)
        change(joined, chance, 15)
        wanted = described(joined)
        subprocess.run(["umount", joined], check=True)
        layers.insert(0, str(upper))
    overlay.flatten(layers, str(stranger))
    assert described(stranger) == wanted, seed
    before = {x: x.lstat().st_ctime_ns for x in disk.rglob("*") if x.is_file()}
    overlay.flatten(layers, str(disk))
    assert described(disk) == wanted, seed
    return sum(x.is_file() and x.lstat().st_ctime_ns == time for x, time in before.items())


# It needs Linux 6.8, which a guest has and Debian 12 has not.
@only_full
def test_a_disk_gets_what_its_layers_show_and_keeps_what_they_leave(needs_root, tmp_path):
    argv = ["unshare", "--mount", sys.executable, "-m", "tests.vmm.builds.test_overlay", tmp_path]
    subprocess.run(argv, cwd=Path(__file__).parents[3], check=True)


if __name__ == "__main__":
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", sys.argv[1]], check=True)
    assert sum(compare(Path(sys.argv[1]), seed) for seed in range(300))
