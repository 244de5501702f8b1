"""What a sandbox has whatever its image: here, one with musl and busybox alone."""

import gzip
import tarfile

from caisson_guest.model.paths import DISK
from tests.support.registry.images import Image, entry, folder, tar
from tests.support.registry.server import LOGIN
from tests.support.size import only_full


@only_full
def test_it_loads_modules_and_starts_with_the_images_disk_folder(product, registry, musl):
    stored = tar(
        folder(f"{DISK[1:]}/data", uid=999),
        entry(f"{DISK[1:]}/data/table", b"rows", uid=999, mode=0o644),
        entry(f"{DISK[1:]}/data/queue", type=tarfile.FIFOTYPE),
    )
    image = registry.push("bare:latest", Image([musl, gzip.compress(stored)]))
    product.client.templates.build("bare", image=image, login=LOGIN)
    with product.sandbox("bare") as box:

        def sh(script):
            return box.run(["sh", "-ec", script], user="root", check=True).stdout.split()

        loaded = "cut -d ' ' -f 1 /proc/modules"
        assert not {"tun", "bridge", "dummy"} & set(sh(loaded))
        sh(": < /dev/net/tun; ip link add one type bridge; modprobe dummy")
        assert {"tun", "bridge", "dummy"} <= set(sh(loaded))

        assert sh(f"grep ' {DISK} ' /proc/mounts")[2] == "ext4"
        assert sh(f"cd {DISK}/data; test -p queue; stat -c %u table; cat table") == ["999", "rows"]
