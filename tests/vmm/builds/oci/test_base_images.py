"""What a build's sandbox can have the host pull."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from caisson_vmm.builds.base_images import BaseImages
from caisson_vmm.model.errors import BuildError
from tests.support.registry.images import Image, digest
from tests.support.registry.server import HOST


def images_of(worker, pulls):
    return BaseImages(SimpleNamespace(scratch=worker.scratch), "", None, pulls, None)


@pytest.mark.parametrize("sealed", [True, False])
async def test_once_steps_run_no_other_image_is_asked_for(worker, sealed):
    (_, named), (other, unnamed) = worker.push(100), worker.push(100)
    async with worker.pulls() as pulls:
        images = images_of(worker, pulls)
        first = await images.manifest(named, "")
        if sealed:
            images.seal()
        assert await images.manifest(named, "") == first
        worker.proxy.requests.clear()
        for asked in ((unnamed, ""), (f"{HOST}/public/app", digest(other.manifest))):
            with pytest.raises(BuildError, match="does not name") if sealed else nullcontext():
                await images.manifest(*asked)
        with pytest.raises(BuildError, match="does not name") if sealed else nullcontext():
            async with images.blob(f"{HOST}/public/app", digest(other.layers[0])) as (_, file):
                assert file.read() == other.layers[0]
        assert bool(worker.proxy.requests) != sealed


async def test_a_layer_is_found_through_an_index_that_buildkit_has_read_before(worker):
    ours, foreign = Image([b"ours"]), Image([b"foreign"], {}, "arm64")
    worker.first.push("public/both:1", foreign, ours)
    async with worker.pulls() as pulls:
        images = images_of(worker, pulls)
        await images.digest(f"{HOST}/public/both:1")
        images.seal()
        for layer in (b"ours", b"foreign"):
            async with images.blob(f"{HOST}/public/both", digest(layer)) as (size, file):
                assert (size, file.read()) == (len(layer), layer)
