"""Templates with one base name the same chunks, however they were made."""

import os

import pytest

from caisson import Sandbox
from caisson_bench.suites.templates import build_with_steps
from caisson_proto.api.v1.build_pb2 import Recipe, RegistryLogin
from caisson_vmm.builds.cache import spent_uploads
from caisson_vmm.store.keys import SHARED
from caisson_vmm.store.manifests import PIN_PREFIX
from tests.support.registry.images import Image, entry, tar
from tests.support.registry.server import LOGIN
from tests.support.size import only_full
from tests.system.templates.building import build, client_in, failure
from tests.system.templates.stored import latest_template, open_store

pytestmark = only_full
BASE, ADDED = 24 << 20, 3 << 20


@pytest.fixture(scope="module")
def layers(musl):
    return [musl, tar(*(entry(f"base/{n}", os.urandom(BASE // 96)) for n in range(96)))]


@pytest.fixture(scope="module")
def base(product, registry, layers):
    """Its image, and its template's object."""
    with product.installation.entered():
        image = registry.push("evaluation/base:1", Image(layers))
        build(product.client, "common", image=image, login=LOGIN, shared=True)
    return image, latest_template(product.installation.home)


def chunks(objects, *object_ids):
    needs = map(objects.references, object_ids)
    return {x: n for each in needs for x, n in zip(each.chunks, each.chunk_bytes, strict=True)}


def added(old, new):
    return sum(size for name, size in new.items() if name not in old)


def lasting(objects):
    listed = {name for name in objects.last_used("") if not name.startswith(PIN_PREFIX)}
    return chunks(objects, *listed - spent_uploads(listed))


@pytest.mark.parametrize(
    "way",
    ["layer", "steps on an image", "steps on a template", "FROM an image", "FROM a template"],
)
def test_a_template_costs_what_it_adds(product, registry, layers, base, tmp_path, way):
    client, home, (image, common) = product.client, product.installation.home, base
    objects, content = open_store(home, tmp_path), os.urandom(ADDED)
    before = lasting(objects)
    if way == "layer":
        own = Image([*layers, tar(entry("task/file", content))])
        build(client, "task", image=registry.push("evaluation/task:1", own), login=LOGIN)
    elif way.startswith("steps"):
        login = RegistryLogin(username=LOGIN[0], password=LOGIN[1])
        recipe = Recipe(image=image, login=login) if "image" in way else Recipe(template="common")
        build_with_steps(client, "task", recipe, tar(entry("file", content)))
    else:
        (folder := tmp_path / "context").mkdir()
        (folder / "file").write_bytes(content)
        first = image if "image" in way else "template:common"
        (folder / "Dockerfile").write_text(f"FROM {first}\nRUN mkdir /task\nCOPY file /task/\n")
        build(client, "task", folder, login=LOGIN)
    task = latest_template(home)
    assert ADDED < added(chunks(objects, common), chunks(objects, task)) < 1.1 * ADDED
    # BuildKit's own cache has the folder and the step's result.
    copies = 3 if way.startswith("FROM") else 1
    assert added(before, lasting(objects)) < (copies + 0.2) * ADDED
    assert objects.manifest(task).spec.shared_template
    with product.sandbox("task") as box:
        assert box.files.read("/task/file") == content
        assert box.run("cat /base/* | wc -c").stdout.split() == [str(BASE)]
    client.templates.delete("task")


def test_a_tenant_shares_only_what_the_root_scope_gave_it(product, base, tmp_path):
    home, (image, common) = product.installation.home, base
    objects = open_store(home, tmp_path)
    with client_in(product, "evaluator") as tenant:
        build(tenant, "pulled", image=image, login=LOGIN)
        (owner,) = {name[:8] for name in chunks(objects, latest_template(home))}
        assert owner != SHARED
        assert "give a login" in failure(tenant, "pulled", image=image)[0]

        files = tar(entry("file", os.urandom(ADDED)))
        build_with_steps(tenant, "derived", Recipe(template="common"), files)
        given, derived = chunks(objects, common), chunks(objects, latest_template(home))
        assert {name[:8] for name in derived.keys() - given.keys()} == {owner}
        assert added(given, derived) < 1.1 * ADDED
        product.client.templates.delete("common")
        with Sandbox.create("derived", client=tenant) as box:
            assert box.run("cat /base/* /task/* | wc -c").stdout.split() == [str(BASE + ADDED)]
