"""What a scope's builds share, and what the cache must not give away."""

import errno

import pytest

from caisson_lib.base.errors import CaissonError
from caisson_vmm.builds.oci.image_spec import Descriptor
from caisson_vmm.builds.oci.reference import parse_reference
from tests.support.registry.images import digest
from tests.support.registry.server import HOST, LOGIN


async def read(worker, name, blob, logins=None):
    """As for a manifest of that repository that names the blob."""
    async with worker.pulls(logins) as pulls:
        registry = pulls.registry(parse_reference(name))
        async with registry.open(Descriptor(digest=digest(blob), size=len(blob))) as file:
            return file.read()


async def test_a_second_pull_only_asks_by_head(worker):
    image, name = worker.push(3 << 20, bytes(1 << 20), b"")
    await worker.pull(name)
    assert await worker.pull(name) == image.layers
    assert {each.method for each in worker.proxy.requests} == {"HEAD"}


async def test_images_share_a_layer_within_a_scope_and_not_beyond(worker):
    one, name = worker.push(1000, 1000, to="public/one")
    two, other = worker.push(one.layers[0], 1000, to="public/two")
    await worker.pull(name)
    for scope, fetched in (("team", [0, 1]), ("rival", [1, 1])):
        assert await worker.pull(other, scope=scope) == two.layers
        assert [len(worker.proxy.asked("GET", digest(each))) for each in two.layers] == fetched


async def test_finished_layers_survive_a_failed_build(worker):
    image, name = worker.push(3 << 20, 1000)
    good, bad = map(digest, image.layers)
    worker.proxy.meddle = lambda each: bad in each.path and setattr(each, "answer", (404, {}))
    await worker.failure(name)
    worker.proxy.meddle = lambda request: None
    assert await worker.pull(name) == image.layers
    assert not worker.proxy.asked("GET", good)


async def test_the_cache_is_no_way_round_a_login(worker):
    image, name = worker.push(1000, to="private/app")
    await worker.pull(name, {HOST: LOGIN})
    for each in (name, f"{HOST}/private/app@{digest(image.manifest)}"):
        assert "give a login" in await worker.failure(each)
    with pytest.raises(CaissonError, match="give a login"):
        await read(worker, name, image.layers[0])
    assert await worker.pull(name, {HOST: LOGIN}) == image.layers
    assert not worker.proxy.asked("GET", "")


async def test_another_repository_cannot_name_what_is_private(worker):
    image, name = worker.push(1000, to="private/app")
    _, own = worker.push(1000, to="public/attacker")
    await worker.pull(name, {HOST: LOGIN})

    async def document():
        async with worker.pulls() as pulls:
            return await pulls.registry(parse_reference(own)).document(digest(image.manifest))

    for attempt in (read(worker, own, image.layers[0]), document()):
        with pytest.raises(CaissonError, match="answered 404"):
            await attempt
    # The control: the registry's word is all that stands in the way.
    worker.proxy.meddle = lambda each: each.method == "HEAD" and setattr(each, "answer", (200, {}))
    assert await read(worker, own, image.layers[0]) == image.layers[0]
    assert await document() == image.manifest


async def test_another_registry_gains_nothing_by_claiming_to_have_a_layer(worker):
    image, name = worker.push(1000, to="private/app")
    await worker.pull(name, {HOST: LOGIN})
    worker.proxy.meddle = lambda request: setattr(
        request, "answer", (200 if request.method == "HEAD" else 404, {})
    )
    with pytest.raises(CaissonError, match="answered 404"):
        await read(worker, "other.test/app", image.layers[0])
    assert await read(worker, f"{HOST}/app", image.layers[0]) == image.layers[0]


async def test_a_damaged_cache_is_pulled_again_and_mended(worker):
    image, name = worker.push(3 << 20)
    await worker.pull(name)
    for chunk in worker.objects.root.glob("chunks/*/*"):
        chunk.write_bytes(b"damaged")
    for fetched in (1, 0):
        assert await worker.pull(name) == image.layers
        assert len(worker.proxy.asked("GET", digest(image.layers[0]))) == fetched


async def test_a_store_that_fails_does_not_fail_the_pull(worker, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    image, name = worker.push(1000)
    monkeypatch.setattr(worker.objects, "put", fail)
    monkeypatch.setattr(worker.objects, "manifest", fail)
    assert await worker.pull(name) == image.layers
