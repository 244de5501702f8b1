"""Templates from images, archives, snapshots and other templates, with real VMs and a registry.

A build that succeeds ends with a boot, so each test checks much with one.
"""

import gzip

import pytest
import zstandard

from caisson import Sandbox, errors
from tests.support.installation import wait_for
from tests.support.registry.images import Image, entry, folder, link, tar
from tests.support.registry.server import LOGIN
from tests.support.size import only_full
from tests.support.testbed import addresses
from tests.system.templates.building import (
    build,
    cached_steps,
    client_in,
    failure,
    no_sandbox_is_left,
)


def test_an_image_needs_no_builder_and_its_snapshot_becomes_a_template(product, registry, glibc):
    client = product.client
    first = tar(
        entry("etc/passwd", b"root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/srv:/bin/sh"),
        entry("old/removed", b"1"),
        entry("old/kept", b"2"),
        entry("renewed/hidden", b"3"),
        folder("srv", uid=1000, gid=1000),
    )
    second = tar(entry("old/.wh.removed"), entry("renewed/new"), entry("renewed/.wh..wh..opq"))
    defaults = {"Env": ["COLOUR=a=b"], "User": "app", "WorkingDir": "/srv", "Cmd": ["false"]}
    layers = [glibc, gzip.compress(first), zstandard.compress(second), b""]
    image = registry.push("plain:1", Image([b"other"], {}, "arm64"), Image(layers, defaults))
    options = {"image": image, "login": LOGIN, "start": "httpd -f -p 8080"}
    lines = build(client, "plain", **options)
    assert {line.step for line in lines} == {"base", "finalize"}
    assert any(line.text.startswith("Booting the template") for line in lines)

    lines = build(client, "plain", **options)
    assert cached_steps(lines) == ["base", "finalize"]
    assert not any(line.text.startswith("Booting") for line in lines)
    with product.sandbox("plain", env={"TOKEN": "the sandbox's own"}) as box:
        facts = box.run("id -un; pwd; echo $COLOUR; ls -A /old /renewed").stdout
        assert facts.split() == ["app", "/srv", "a=b", "/old:", "kept", "/renewed:", "new"]
        box.files.write("note", "mine")
        changes = "mv /old /moved; rm /renewed/new; echo kept > /var/lib/caisson/disk/file"
        box.run(changes, user="root", check=True)
        box.snapshot("changed")

    product.cli("template", "build", "frozen", "--snapshot", "changed", "--memory", "256M")
    client.snapshots.delete("changed")
    client.templates.delete("plain")
    with product.sandbox("frozen") as box:
        assert box.info.shape.memory_mib == 256
        facts = "id -un; echo $COLOUR$TOKEN; stat -c %U note; ls -A /old /moved /renewed"
        assert box.run(facts).stdout.split() == [
            "app",
            "a=b",
            "app",
            "/moved:",
            "kept",
            "/renewed:",
        ]
        assert box.files.read_text("/var/lib/caisson/disk/file") == "kept\n"
        wait_for(lambda: box.run("wget -qO- http://127.0.0.1:8080/note").stdout == "mine", "httpd")
    client.templates.delete("frozen")
    with client_in(product, "elsewhere") as stranger, product.sandbox() as box:
        theft = failure(stranger, "theft", snapshot=box.snapshot().id)[0]
        assert "There is no snapshot" in theft


@only_full
def test_a_musl_archive_belongs_to_its_scope_and_outlives_crashes(product, musl, tmp_path):
    installation, archive = product.installation, tmp_path / "image.tar.gz"
    canary = tmp_path / "canary"
    canary.write_text("host")
    hostile = tar(link("out", tmp_path), folder(str(tmp_path)), entry("out/canary", b"guest"))
    archive.write_bytes(Image([musl, hostile, hostile]).docker_archive())
    with (
        client_in(product, "acme") as acme,
        client_in(product, "acme/lab") as lab,
        client_in(product, "rival") as rival,
    ):
        build(acme, "small:v1", archive=archive)
        template = acme.templates.get("small")
        with pytest.raises(errors.TemplateNotFoundError, match="tag 'default'"):
            acme.templates.prepare("small")
        acme.templates.tag("small:v1", ["default"])
        for stranger in (lab, rival):
            assert "small" not in [each.name for each in stranger.templates.list()]
            assert not stranger.builds.list()
            for name in ("small", template.id):
                with pytest.raises(errors.TemplateNotFoundError):
                    Sandbox.create(name, client=stranger)
                with pytest.raises(errors.TemplateNotFoundError):
                    stranger.templates.delete(name)
                assert "no template" in failure(stranger, "theft", template=name)[0]
            stranger.templates.delete("theft")

        # The same steps are cached for their own scope, and for no other.
        fails = {"archive": archive, "start": "echo cannot bind >&2; exit 3", "ready": "false"}
        message, lines = failure(acme, "small", **fails)
        assert "[finalize]" in message and "status 3" in message and "cannot bind" in message
        assert cached_steps(lines) == ["base", "finalize"]
        # The name and the id of the account `user` are still free for a step to take.
        step = "RUN ! grep -e ^user: -e :1000: /etc/passwd && echo going; exit 7"
        (tmp_path / "Dockerfile").write_text(f"FROM ignored\n{step}\n")
        message, lines = failure(rival, "small", tmp_path, archive=archive)
        assert message.endswith(
            "[line 2]. The command ended with status 7. Its output ends with:\ngoing"
        )
        assert cached_steps(lines) == []

        (tmp_path / "Dockerfile").write_text("FROM template:small\nRUN echo begun; sleep 999\n")
        for service in ("vmm", "scheduler"):
            begun = acme.templates.build("small", tmp_path, wait=False)
            assert any(x.text.endswith(" begun") for x in acme.builds.log(begun.id, follow=True))
            installation.kill(service)
            installation.wait_ready()
            with pytest.raises(errors.TemplateBuildFailedError, match="A service stopped"):
                acme.builds.wait(begun.id, on_log=print)
            no_sandbox_is_left(product)

        (tmp_path / "Dockerfile").write_text("FROM template:small\nRUN touch /one\n")
        with installation.failpoint("scheduler.build.stored") as stored:
            begun = acme.templates.build("small", tmp_path, wait=False)
            stored.wait()
            installation.kill("scheduler")
        with pytest.raises(errors.TemplateBuildFailedError, match="A service stopped"):
            acme.builds.wait(begun.id, on_log=print)
        no_sandbox_is_left(product)

        # None of those failures took the tag.
        with Sandbox.create("small", client=acme) as box:
            result = box.run(f"hello; id -un; pwd; cat {canary}; ls /one /bin/bash")
        assert result.stdout == "linked with musl\nroot\n/\nguest"
        assert canary.read_text() == "host"


@only_full
def test_a_shared_template_serves_the_scopes_below_from_a_pool(product):
    installation = product.installation
    with installation.killed("scheduler"):
        installation.configure({"scheduler": {"pool_size": 1}})
    build(product.client, "tools", template="base", shared=True)
    with client_in(product, "tenant") as tenant:
        with pytest.raises(errors.PermissionDeniedError):
            tenant.templates.delete("tools")

        def from_pool():
            with Sandbox.create("tools", client=tenant) as box:
                facts = "id -un; sudo touch /new && echo written"
                assert box.run(facts).stdout == "user\nwritten\n"
                return box.info.from_pool

        wait_for(from_pool, "a warm sandbox")
    product.cli("template", "rm", "tools")
    machines = installation.home.state("vmm") / "machines"
    wait_for(lambda: not list(machines.iterdir()), "the pool to be emptied")


def test_a_registry_at_a_private_address_needs_the_operators_leave(product, registry, tiny):
    image, asked = "intranet.test:5000/absent", "/v2/absent/manifests/latest"
    message, _ = failure(product.client, "inside", image=image, login=LOGIN)
    assert f"{addresses.INTRANET} is a private address" in message
    assert asked not in registry.log.read_text()
    with product.netgw_with(allow_private=[*addresses.PUBLIC, addresses.INTRANET]):
        assert "no such image" in failure(product.client, "inside", image=image, login=LOGIN)[0]
    assert asked in registry.log.read_text()


def test_a_layer_in_an_oci_layout_that_unpacks_to_too_much_is_stopped(product, tmp_path):
    bomb = Image([zstandard.compress(tar(entry("small")) + bytes(65 << 20))])
    with product.without("vmm"):
        product.installation.configure({"vmm": {"template_disk_mib": 64}})
    (tmp_path / "layout.tar").write_bytes(bomb.oci_archive())
    message, _ = failure(product.client, "bomb", archive=tmp_path / "layout.tar")
    with product.without("vmm"):
        product.installation.configure({"vmm": {"template_disk_mib": 16384}})
    assert "over 64 MiB" in message
