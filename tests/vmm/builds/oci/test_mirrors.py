"""A mirror with a path and a login of its own, in front of a registry."""

import base64

import pytest

from caisson_lib.base.errors import CaissonError
from caisson_vmm.builds.oci.reference import Reference
from tests.support.registry.images import Image, digest
from tests.support.registry.server import BASIC, HOST, LOGIN, OTHER_LOGIN

MIRROR = "mirror.test"
MIRROR_LOGIN = ":".join(OTHER_LOGIN)
MIRROR_BASIC = "Basic " + base64.b64encode(MIRROR_LOGIN.encode()).decode()


def configure(worker, mirror=f"{MIRROR}/hub/cache", login=MIRROR_LOGIN, of=HOST):
    worker.vmm = {"registry_mirrors": {of: mirror}, "registry_mirror_logins": {of: login}}


def mirrored(worker, *layers, to="public/app"):
    configure(worker)
    image, name = worker.push(*layers, to=to)
    worker.second.push(name.replace(HOST, "hub/cache"), image)
    return image, name


def authorizations(worker, host):
    return {
        each.headers.get("authorization") for each in worker.proxy.requests if each.host == host
    }


async def test_a_mirror_serves_all_and_is_never_given_the_builds_login(worker):
    image, name = mirrored(worker, 1000)
    assert await worker.pull(name, {HOST: LOGIN, MIRROR: LOGIN}) == image.layers
    assert authorizations(worker, MIRROR) == {None, MIRROR_BASIC}
    assert all(each.path.endswith(f"?ns={HOST}") for each in worker.proxy.requests)


async def test_a_plain_host_mirrors_docker_hub(worker):
    image, name = worker.push(1000)
    worker.vmm = {"registry_mirrors": {"docker.io": HOST}}
    assert await worker.pull(name.removeprefix(f"{HOST}/")) == image.layers
    assert {each.host for each in worker.proxy.requests} == {HOST}


@pytest.mark.parametrize(
    "fault", [*({"answer": (code, {})} for code in (401, 404, 429, 503)), {"cut_after": -1}]
)
async def test_the_registry_stands_in_with_the_builds_login(worker, fault):
    image, name = mirrored(worker, 1000, to="private/app")
    worker.proxy.meddle = lambda request: request.host == MIRROR and vars(request).update(fault)
    assert await worker.pull(name, {HOST: LOGIN}) == image.layers
    assert worker.first.token_requests == [BASIC]
    assert MIRROR_BASIC not in authorizations(worker, HOST)
    assert not worker.proxy.asked("GET", "", MIRROR)
    [line] = worker.lines
    assert MIRROR in line and line.endswith(f"Asking {HOST}.")


async def test_the_registry_stands_in_for_a_mirror_that_cannot_be_reached(worker):
    image, name = worker.push(1000)
    for mirror in ("unknown.test", f"{MIRROR}:444"):
        configure(worker, mirror)
        assert await worker.pull(name) == image.layers


@pytest.mark.parametrize("fault", [{"answer": (404, {})}, {"rewrite": bytes.swapcase}])
async def test_a_layer_that_the_mirror_lacks_or_damages_comes_from_the_registry(worker, fault):
    image, name = mirrored(worker, 1000)
    layer = digest(image.layers[0])
    worker.proxy.meddle = lambda request: (
        request.host == MIRROR and layer in request.path and vars(request).update(fault)
    )
    assert await worker.pull(name) == image.layers


async def test_a_mirror_that_is_making_progress_is_kept(worker):
    image, name = mirrored(worker, 300_000)
    worker.proxy.meddle = lambda request: setattr(request, "cut_after", 100_000)
    assert await worker.pull(name) == image.layers
    assert {each.host for each in worker.proxy.requests} == {MIRROR}


async def test_a_mirror_is_retried_where_the_registry_is_out_of_reach(worker):
    configure(worker, of="unknown.test")
    worker.second.push("hub/cache/app:1", Image([b"layer"]))
    answers = [(503, {})] * 3
    worker.proxy.meddle = lambda request: answers and setattr(request, "answer", answers.pop())
    assert await worker.pull("unknown.test/app:1") == [b"layer"]


async def test_a_failure_names_both_and_no_password(worker, caplog):
    configure(worker, login="operator:hunter2")
    message = await worker.failure(f"{HOST}/public/none")
    assert f"{MIRROR} answered 401" in message and f"{HOST} answered 404" in message
    assert "hunter2" not in f"{message} {worker.lines} {caplog.text}"


async def test_a_mirrors_login_reaches_only_what_is_under_its_path(worker):
    worker.second.push("payroll/app:1", Image([b"secret"]))
    configure(worker)
    assert "give a login" in await worker.failure(f"{MIRROR}/payroll/app:1")
    await worker.failure(f"{HOST}/payroll/app:1")
    async with worker.pulls() as pulls:
        with pytest.raises(CaissonError, match="not an image's name"):
            pulls.registry(Reference(HOST, "../../payroll/app", "1"))
    configure(worker, MIRROR)
    assert await worker.pull(f"{HOST}/payroll/app:1") == [b"secret"]


async def test_a_login_in_a_file_is_read_for_each_build(worker, tmp_path, caplog):
    image, name = mirrored(worker, 1000)
    configure(worker, login=str(tmp_path / "login"))
    assert await worker.pull(name) == image.layers
    assert "cannot read a file in vmm.registry_mirror_logins" in caplog.text
    (tmp_path / "login").write_text(f"{MIRROR_LOGIN}\n")
    assert await worker.pull(name) == image.layers
    assert {each.host for each in worker.proxy.requests} == {MIRROR}
