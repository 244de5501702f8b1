"""What a build deletes is no part of its template."""

import os

from tests.support.registry.images import Image, digest, entry, folder, link, tar
from tests.support.registry.server import LOGIN
from tests.support.size import only_full
from tests.system.templates.stored import latest_template, open_store, raw_disk

DOCKERFILE = """\
FROM {image}
RUN head -c 20971520 /dev/urandom > /gone && head -c 4194304 /dev/urandom > /kept
RUN rm /gone /key /many/one && mv /old /moved && rm -r /renewed && mkdir /renewed && echo 2 >> /a
"""


@only_full
def test_a_template_holds_no_file_that_a_step_or_a_layer_deleted(product, registry, musl, tmp_path):
    kept, by_step, by_layer = (os.urandom(16).hex().encode() for _ in range(3))
    lower = tar(
        *map(folder, ("many", "old", "renewed")),
        *(entry("key", by_step * 9999), entry("token", by_layer * 9999)),
        *(entry("many/one", by_step), entry("many/two", kept), entry("renewed/x", by_step)),
        *(entry("old/file"), entry("a", b"1\n"), link("b", "a", hard=True)),
    )
    image = Image([musl, lower, tar(entry(".wh.token"), entry("small", b"1"))])
    pinned = f"{registry.push('deleting:latest', image)}@{digest(image.manifest)}"
    (tmp_path / "Dockerfile").write_text(DOCKERFILE.format(image=pinned))
    product.client.templates.build("deleting", tmp_path, login=LOGIN)
    with product.sandbox("deleting") as box:
        facts = box.run("ls -A /key /token /old /many /moved /renewed; cat /a /b").stdout
        assert facts.split() == ["/many:", "two", "/moved:", "file", "/renewed:", "1", "2", "1"]
    home = product.installation.home
    disk = raw_disk(open_store(home, tmp_path), latest_template(home))
    assert 4 < len(disk) >> 20 < 20
    assert kept in disk and by_step not in disk and by_layer not in disk
