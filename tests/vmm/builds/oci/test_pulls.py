"""Pulls from Debian's docker-registry, through a proxy that fails as networks and registries do."""

import asyncio
import threading
import tracemalloc
from types import SimpleNamespace

import pytest

from caisson_lib.base.errors import CaissonError
from caisson_vmm.builds.oci import repository, retries
from caisson_vmm.builds.oci.downloads import AT_ONCE
from caisson_vmm.builds.oci.image_spec import Descriptor
from caisson_vmm.builds.oci.reference import parse_reference
from tests.support.registry.images import Image, digest, index
from tests.support.registry.server import BASIC, HOST, IDENTITY_TOKEN, LOGIN

KIB = 1 << 10


def fetches(request, blob):
    return request.method == "GET" and digest(blob) in request.path


def described(blob):
    return Descriptor(digest=digest(blob), size=len(blob))


@pytest.fixture
def pauses(monkeypatch):
    taken = []

    async def sleep(seconds):
        taken.append(seconds)

    monkeypatch.setattr(repository, "asyncio", SimpleNamespace(sleep=sleep))
    return taken


async def test_layers_come_whole_even_if_empty_or_repeated(worker):
    image, name = worker.push(3000 * KIB, b"", b"twice", b"twice")
    assert await worker.pull(name) == image.layers
    assert len(worker.proxy.asked("GET", digest(b"twice"))) == 1


async def test_documents_are_exact_and_a_tag_is_resolved_once_by_head(worker):
    ours, theirs = Image([b"ours"]), Image([b"theirs"], architecture="arm64")
    worker.first.push("public/both:1", theirs, ours)
    async with worker.pulls() as pulls:
        registry = pulls.registry(parse_reference(f"{HOST}/public/both:1"))
        assert await registry.digest() == digest(index(theirs, ours))
        assert worker.proxy.asked("GET", "") == []
        worker.first.push("public/both:1", Image([b"moved"]))
        assert await registry.document(await registry.digest()) == index(theirs, ours)
        assert await registry.document(digest(theirs.manifest)) == theirs.manifest
        assert [each.digest for each in (await registry.image()).layers] == [digest(b"ours")]
        with pytest.raises(CaissonError, match="not a digest"):
            await registry.document("../../other/manifests/1")
    assert await worker.pull(f"{HOST}/public/both@{digest(ours.manifest)}") == ours.layers


@pytest.mark.parametrize(
    "fault", [{"answer": (405, {})}, {"hidden_headers": ("docker-content-digest",)}]
)
async def test_one_get_stands_in_for_a_head_that_gives_no_digest(worker, fault):
    image, name = worker.push(KIB)
    worker.proxy.meddle = lambda request: request.method == "HEAD" and vars(request).update(fault)
    assert await worker.pull(name) == image.layers
    assert [each.status for each in worker.proxy.asked("GET", "/manifests/")].count(200) == 1


@pytest.mark.parametrize(
    "fault",
    [
        *({"answer": (status, {})} for status in (408, 429, 500, 502, 503)),
        {"cut_after": -1},
        {"cut_after": -1, "reset": True},
        {"cut_after": 10},
    ],
)
async def test_each_request_is_retried(worker, fault):
    image, name = worker.push(KIB)

    def meddle(request):
        if len(worker.proxy.asked(request.method, request.path)) <= 2:
            vars(request).update(fault)

    worker.proxy.meddle = meddle
    assert await worker.pull(name) == image.layers
    assert any(digest(image.layers[0])[:19] in line and "again" in line for line in worker.lines)


async def test_retry_after_is_obeyed_within_a_bound(worker, pauses):
    image, name = worker.push(KIB)
    answers = [(429, {"Retry-After": "7"})]
    worker.proxy.meddle = lambda request: answers and setattr(request, "answer", answers.pop())
    assert await worker.pull(name) == image.layers
    answers.append((429, {"Retry-After": "21600"}))
    assert "rate limit is spent" in await worker.failure(name)
    assert pauses == [7]


async def test_retries_end_and_the_error_names_the_layer_and_the_cause(worker):
    image, name = worker.push(KIB, KIB)
    bad = image.layers[1]
    worker.proxy.meddle = lambda each: fetches(each, bad) and setattr(each, "answer", (503, {}))
    message = await worker.failure(name)
    assert message.startswith(f"Layer {digest(bad)[:19]} of {HOST}/public/app")
    assert "answered 503" in message
    assert len(worker.proxy.asked("GET", digest(bad))) == retries.MAX_PAUSES + 1


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (f"{HOST}/public/none", "no such image"),
        (f"{HOST}/private/app", "give a login"),
        ("uncertified.test/app", "upstream_ca"),
        ("unknown.test/app", "cannot be reached"),
        (f"{HOST}:0/app", "malformed address"),
        (f"{HOST}:65979/app", "malformed address"),
    ],
)
async def test_what_will_not_pass_is_not_retried(worker, pauses, name, cause):
    assert cause in await worker.failure(name)
    assert pauses == []


async def test_a_layer_resumes_for_as_long_as_it_makes_progress(worker):
    image, name = worker.push(2000 * KIB)
    worker.proxy.meddle = lambda request: setattr(request, "cut_after", 200 * KIB)
    assert await worker.pull(name) == image.layers
    requests = worker.proxy.asked("GET", digest(image.layers[0]))
    assert [each.status for each in requests] == [200] + [206] * 9
    assert sum(each.sent for each in requests) == 2000 * KIB


@pytest.mark.parametrize("fault", [{"reset": True}, {"hidden_headers": ("content-length",)}])
async def test_a_layer_resumes_after_a_reset_or_an_end_that_looks_clean(worker, fault):
    image, name = worker.push(2000 * KIB)

    def meddle(request):
        if fetches(request, image.layers[0]) and "range" not in request.headers:
            vars(request).update(fault, cut_after=1500 * KIB, bytes_per_second=20e6)

    worker.proxy.meddle = meddle
    assert await worker.pull(name) == image.layers
    assert worker.proxy.requests[-1].status == 206


async def test_a_server_that_ignores_range_is_read_past_what_is_had(worker):
    image, name = worker.push(500 * KIB)
    cuts = [300 * KIB, 50 * KIB, 100 * KIB + 1]

    def meddle(request):
        if fetches(request, image.layers[0]):
            request.headers.pop("range", None)
            request.cut_after = cuts.pop() if cuts else None

    worker.proxy.meddle = meddle
    assert await worker.pull(name) == image.layers
    cuts += [100 * KIB] * 100
    assert "connection to registry.test failed" in await worker.failure(name, scope="another")


async def test_a_token_that_runs_out_is_renewed_once_for_all_layers(worker):
    image, name = worker.push(*[200 * KIB] * AT_ONCE, to="private/app")
    expired = set()

    def meddle(request):
        if request.headers.get("authorization") in expired:
            del request.headers["authorization"]
        elif not expired and any(fetches(request, layer) for layer in image.layers):
            request.cut_after = 100 * KIB
            expired.add(request.headers["authorization"])

    worker.proxy.meddle = meddle
    assert await worker.pull(name, {HOST: LOGIN}) == image.layers
    assert worker.first.token_requests == [BASIC, BASIC]


async def test_a_signed_link_that_runs_out_is_asked_for_again(worker):
    image, name = worker.push(200 * KIB, to="private/app")
    links, at_storage = [], []

    def meddle(request):
        if request.host == "storage.test":
            at_storage.append(dict(request.headers))
            request.headers["authorization"] = links[-1]
            request.cut_after = 100 * KIB if len(links) == 1 else None
            request.answer = (403, {}) if len(links) == 2 else None
        elif fetches(request, image.layers[0]):
            links.append(request.headers["authorization"])
            request.answer = 307, {"Location": f"https://storage.test{request.path}?sig=hush"}

    worker.proxy.meddle = meddle
    assert await worker.pull(name, {HOST: LOGIN}) == image.layers
    assert [each.get("range") for each in at_storage] == [None, *["bytes=102400-"] * 2]
    assert not any("authorization" in each for each in at_storage)
    assert "hush" not in str(worker.lines)


async def test_a_damaged_layer_or_manifest_is_refused(worker):
    image, name = worker.push(KIB)
    for blob, named in ((image.manifest, "public/app@sha256:"), (image.layers[0], "Layer sha256:")):
        worker.proxy.meddle = lambda request, blob=blob: (
            fetches(request, blob) and setattr(request, "rewrite", bytes.swapcase)
        )
        message = await worker.failure(name)
        assert named in message and "does not match its digest" in message
    worker.proxy.meddle = lambda request: None
    assert await worker.pull(name) == image.layers


async def test_a_layer_whose_pieces_do_not_fit_starts_over(worker):
    image, name = worker.push(200 * KIB)

    def meddle(request):
        if fetches(request, image.layers[0]) and len(worker.proxy.asked("GET", request.path)) == 1:
            request.cut_after, request.rewrite = 100 * KIB, bytes.swapcase

    worker.proxy.meddle = meddle
    assert await worker.pull(name) == image.layers


@pytest.mark.parametrize(
    ("size", "cause"), [(10, "more than the 10"), (2000, "is shorter than"), (2 << 30, "is over")]
)
async def test_a_layer_of_another_size_than_is_stated_is_refused(worker, size, cause):
    image, name = worker.push(KIB)
    async with worker.pulls() as pulls:
        stated = Descriptor(digest=digest(image.layers[0]), size=size)
        with pytest.raises(CaissonError, match=cause):
            async with pulls.registry(parse_reference(name)).open(stated):
                pass


async def test_layers_are_fetched_a_few_at_once(worker):
    image, name = worker.push(*[KIB] * (2 * AT_ONCE))
    together, begun = threading.Barrier(AT_ONCE, timeout=60), []

    def meddle(request):
        if any(fetches(request, layer) for layer in image.layers):
            begun.append(request)
            together.wait()
            request.rewrite = lambda chunk: seen.append(sum(not e.sent for e in begun)) or chunk

    seen = []
    worker.proxy.meddle = meddle
    assert await worker.pull(name) == image.layers
    assert max(seen) == AT_ONCE


async def test_readers_share_a_download_that_outlives_one_who_leaves(worker):
    image, name = worker.push(200 * KIB)
    [layer], arrived, go = image.layers, threading.Event(), threading.Event()
    worker.proxy.meddle = lambda request: fetches(request, layer) and (arrived.set(), go.wait(60))
    async with worker.pulls() as pulls:
        registry = pulls.registry(parse_reference(name))
        await registry.digest()

        async def read():
            async with registry.open(described(layer)) as file:
                start = file.read(10)
                await asyncio.sleep(0)
                return start + file.read()

        leaver, *readers = (asyncio.create_task(read()) for _ in range(3))
        await asyncio.to_thread(arrived.wait, 60)
        leaver.cancel()
        go.set()
        assert await asyncio.gather(*readers) == [layer, layer]
    assert len(worker.proxy.asked("GET", digest(layer))) == 1


async def test_fetching_ahead_ends_with_the_build(worker):
    image, name = worker.push(*[200 * KIB] * 5)
    before = asyncio.all_tasks()
    async with worker.pulls() as pulls:
        registry = pulls.registry(parse_reference(name))
        layers = (await registry.image()).layers
        worker.proxy.meddle = lambda request: setattr(request, "bytes_per_second", 100)
        registry.prefetch(layers)
        while not worker.proxy.asked("GET", digest(image.layers[0])):
            await asyncio.sleep(0.01)
    assert asyncio.all_tasks() == before


async def test_memory_does_not_grow_with_a_layer(worker):
    image, name = worker.push(128 << 20)
    layer = described(image.layers[0])
    tracemalloc.start()
    try:
        for _ in ("from the registry", "from the cache"):
            async with worker.pulls() as pulls, pulls.registry(parse_reference(name)).open(layer):
                pass
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < layer.size / 2


async def test_a_login_goes_only_to_its_own_registry(worker):
    image, name = worker.push(KIB, to="private/app")
    worker.second.push("private/app:1", image)
    assert "give a login" in await worker.failure("other.test/private/app:1", {HOST: LOGIN})
    assert not any("authorization" in each.headers for each in worker.proxy.requests)
    assert "give a login" in await worker.failure(name, {"other.test": LOGIN})
    assert worker.first.token_requests == [None]
    assert await worker.pull("other.test/private/app:1", {"other.test": LOGIN}) == image.layers


@pytest.mark.parametrize("hub", ["docker.io", "index.docker.io", "registry-1.docker.io"])
async def test_docker_hub_has_three_names(worker, hub):
    image, name = worker.push(KIB, to="library/app")
    short = name.rpartition("/")[2]
    assert await worker.pull(short, {hub: LOGIN}) == image.layers
    assert await worker.pull(f"{hub}/{short}", {"docker.io": LOGIN}) == image.layers


async def test_an_identity_token_is_exchanged_and_goes_nowhere_else(worker):
    image, name = worker.push(KIB, to="private/app")
    login = ("<token>", IDENTITY_TOKEN)
    assert await worker.pull(name, {HOST: login}) == image.layers
    assert worker.first.token_requests == [IDENTITY_TOKEN]
    assert "and the login" in await worker.failure(name, {HOST: ("<token>", "revoked")})

    def meddle(request):
        challenge = {"WWW-Authenticate": f'Bearer realm="https://{HOST}/token"'}
        moved = {"Location": "https://other.test/token"}
        request.answer = (307, moved) if request.path == "/token" else (401, challenge)

    worker.proxy.meddle = meddle
    assert "redirects a login" in await worker.failure(name, {HOST: login})
    assert {each.host for each in worker.proxy.requests} == {HOST}
