"""What a build deletes is no part of its template."""

from caisson_vmm.host import layout
from tests.support.registry.images import Image
from tests.support.registry.server import LOGIN
from tests.support.size import only_full

DOCKERFILE = """\
FROM {image}
RUN head -c 20971520 /dev/urandom > /gone && head -c 4194304 /dev/urandom > /kept
RUN rm /gone
"""


@only_full
def test_a_template_holds_no_file_that_a_step_deleted(product, registry, musl, tmp_path):
    image = registry.push("deleting:latest", Image([musl]))
    (tmp_path / "Dockerfile").write_text(DOCKERFILE.format(image=image))
    product.client.templates.build("deleting", tmp_path, login=LOGIN)
    with product.sandbox("deleting") as box:
        drive = layout.machines_folder(product.installation.home) / box.id / layout.TEMPLATE
        assert 4 < drive.stat().st_blocks * 512 >> 20 < 20
