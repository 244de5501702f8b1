"""A slim Debian image, and an apt repository of the real packages that it lacks."""

import asyncio
import tarfile

from caisson_lib.settings import load_settings
from caisson_vmm.images.cache import Cache, Recipe
from caisson_vmm.images.debian import SUITE, Debian
from caisson_vmm.images.programs import run
from tests.support.installation import CACHE

_LAYER = "layer.tar.gz"
# The new system still has the mirrors and the resolver that it was installed with.
_SCRIPT = f"""
source=$1; shift
find tree/var/cache/apt -type f -delete
chroot tree apt-get update
chroot tree apt-get install --download-only --no-install-recommends --yes "$@"
mkdir out; number=0
for deb in tree/var/cache/apt/archives/*.deb; do
    name=$((number += 1)).deb
    dpkg-deb --field "$deb"
    echo "Filename: ./$name"
    echo "Size: $(stat -c %s "$deb")"
    echo "SHA256: $(sha256sum < "$deb" | cut -d' ' -f1)"
    echo
    mv "$deb" out/$name
done > out/Packages
printf 'Date: %s\\nSHA256:\\n %s %s Packages\\n' 'Thu, 01 Jan 2015 00:00:00 UTC' \\
    "$(sha256sum < out/Packages | cut -d' ' -f1)" "$(stat -c %s out/Packages)" > out/Release

find tree/var/cache/apt tree/var/lib/apt/lists tree/etc/apt/sources.list.d -type f -delete
echo "$source" > tree/etc/apt/sources.list
tar -C tree -c . | gzip -1 > out/{_LAYER}
tar -C out -cf result .
"""


def slim_debian(url, packages):
    """The image's layer, and the files by name of the repository that it expects at `url`."""
    cache, source = Cache(CACHE), f"deb [trusted=yes] {url} ./"
    debian = Debian(cache.root / "debian", load_settings().vmm)

    async def make(work, progress):
        await debian.install(["apt"], work / "tree", progress)
        await run("sh", "-ec", _SCRIPT, "sh", source, *packages, cwd=work)
        return work / "result"

    recipe = Recipe("test-slim", "test-slim", [SUITE, source, packages, _SCRIPT], make)
    with tarfile.open(asyncio.run(cache.obtain(recipe, print)).path) as made:
        files = {each.name[2:]: made.extractfile(each).read() for each in made if each.isfile()}
    return files.pop(_LAYER), files
