"""Templates from images, archives and Dockerfiles, with real VMs and a real registry.

A build that succeeds ends with a boot, so each test checks much with one.
"""

import gzip
import json
import subprocess
from contextlib import contextmanager

import pytest
import zstandard

from caisson import Client, Sandbox, errors
from tests.support.installation import wait_for
from tests.support.registry.images import Image, entry, folder, link, tar
from tests.support.registry.server import BASIC, LOGIN
from tests.support.size import only_full
from tests.support.testbed import addresses

CACHED = "Taken from the cache"
DOCKERFILE = """\
# syntax=docker/dockerfile:1
arg IMAGE
from ${IMAGE} as only
ARG FLAVOUR=plain
env PATH="/opt/tools:$PATH" \\
    # A comment in the middle of an instruction.
    MOTTO='cost $5'

user root
workdir data
copy --chown=app --chmod=750 tool.sh /opt/tools/tool
copy src/ ./
run head -c 8 /dev/urandom | xxd -p > stamp \\
    && echo "flavour $FLAVOUR" > /dev/stdout \\
    && wget -qO /dev/null http://api.test/ && echo reached \\
    && ! wget -qO /dev/null http://docs.test/; sleep 999 &
user app
expose 8080
healthcheck --interval=5s cmd wget -qO /dev/null http://127.0.0.1:8080/stamp
cmd httpd -f -p 8080
"""


def build(client, name, *arguments, **options):
    """The lines of its log."""
    lines = []
    client.templates.build(name, *arguments, on_log=lines.append, **options)
    return lines


def failure(client, name, *arguments, **options):
    lines = []
    with pytest.raises(errors.TemplateBuildFailedError) as raised:
        client.templates.build(name, *arguments, on_log=lines.append, **options)
    return str(raised.value), lines


def cached_steps(lines):
    return [line.step for line in lines if line.text == CACHED]


def no_sandbox_is_left(product):
    wait_for(lambda: not Sandbox.list(client=product.client), "the build's sandbox to go")


@contextmanager
def client_in(product, scope, *options):
    product.client.scopes.create(scope)
    product.cli("scope", "set", scope, *options)
    key = product.client.keys.create(scope=scope, role="use")
    with Client(product.installation.url, key.token) as client:
        yield client


@pytest.fixture(scope="module")
def app_image(registry, glibc):
    first = tar(
        entry("etc/passwd", b"root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/srv:/bin/sh"),
        entry("old/removed", b"1"),
        entry("old/kept", b"2"),
        entry("renewed/hidden", b"3"),
        folder("srv", uid=1000, gid=1000),
    )
    second = tar(entry("old/.wh.removed"), entry("renewed/new"), entry("renewed/.wh..wh..opq"))
    layers = [glibc, gzip.compress(first), zstandard.compress(second)]
    defaults = {"Env": ["PATH=/usr/bin", "COLOUR=a=b"], "User": "app", "WorkingDir": "/srv"}
    return registry.push("team/app:1", Image([b"other"], {}, "arm64"), Image(layers, defaults))


@pytest.fixture(scope="module")
def tiny(registry, musl):
    return registry.push("tiny:latest", Image([musl]))


def test_a_dockerfile_on_a_private_image_is_built_cached_and_rebuilt(product, app_image, tmp_path):
    client, installation = product.client, product.installation
    (tmp_path / "Dockerfile").write_text(DOCKERFILE, newline="\r\n")
    (tmp_path / ".dockerignore").write_text("**/*.key\r\n")
    (tmp_path / "tool.sh").write_text("#!/bin/sh\necho tool ran\n")
    (tmp_path / "src/deep").mkdir(parents=True)
    (tmp_path / "src/deep/page").write_text("first")
    (tmp_path / "src/deep/private.key").touch()

    built = product.cli(
        *("template", "build", "app", tmp_path, "--allow", "api.test", "--username", LOGIN[0]),
        *("--build-arg", f"IMAGE={app_image}", "--build-arg", "FLAVOUR=mint"),
        input=f"{LOGIN[1]}\n",
    )
    assert "[line 13] flavour mint\n" in built.stderr and "[line 13] reached\n" in built.stderr
    assert "bad address 'docs.test'" in built.stderr and CACHED not in built.stderr
    listed = json.loads(product.cli("template", "ls", "--json").stdout)
    (tag,) = next(each["tags"] for each in listed if each["name"] == "app")
    assert (tag["name"], tag["build_id"]) == ("default", built.stdout.strip())

    old = product.sandbox("app")
    facts = 'id -un; pwd; echo "$COLOUR|$MOTTO|$PATH|$FLAVOUR"; tool; ls /old deep; pidof sleep'
    assert old.run(facts).stdout.split("\n") == [
        *("app", "/srv/data", "a=b|cost $5|/opt/tools:/usr/bin|", "tool ran"),
        *("/old:", "kept", "", "deep:", "page", ""),
    ]
    assert old.run("stat -c %U:%a /opt/tools/tool deep/page").stdout == "app:750\nroot:644\n"
    assert old.run("ls -A /renewed").stdout == "new\n"
    assert old.run("id -un", user="user").stdout == "user\n"
    assert old.files.write("note", "mine").owner == "app"
    served = "wget -qO- http://127.0.0.1:8080/stamp"
    stamp = old.run(served).stdout
    assert len(stamp) == 17
    snapshot = old.snapshot()

    again = {"login": LOGIN, "build_args": {"IMAGE": app_image, "FLAVOUR": "mint"}}
    (tmp_path / "src/deep/page").write_text("second")
    lines = build(client, "app", tmp_path, allow=["api.test"], **again)
    assert cached_steps(lines) == ["base", "line 9", "line 10", "line 11"]
    with product.sandbox("app") as new:
        assert new.run("cat deep/page").stdout == "second"
        assert new.run(served).stdout != stamp

    # The cache is no way around the login.
    message, _ = failure(client, "app", tmp_path, **again | {"login": (LOGIN[0], "wrong")})
    assert "answered 401" in message

    client.templates.delete("app")
    with pytest.raises(errors.TemplateNotFoundError):
        product.sandbox("app")
    bases = installation.home.state("vmm") / "bases"
    wait_for(lambda: len(list(bases.iterdir())) == 1, "the template's bases to go")
    assert old.run("cat deep/page").stdout == "first"
    old.delete()
    with product.sandbox(snapshot.id) as restored:
        assert restored.run(f"{served}; id -un; pwd").stdout == f"{stamp}app\n/srv/data\n"

    no_sandbox_is_left(product)
    for text in (LOGIN[1], BASIC.split()[1]):
        found = ["grep", "-rlaF", text, installation.home.path, "--exclude-dir=bases"]
        assert subprocess.run(found, capture_output=True, text=True).stdout == ""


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

        (tmp_path / "Dockerfile").write_text("FROM template:small\nRUN touch /one\nRUN sleep 999\n")
        for service in ("vmm", "scheduler"):
            begun = acme.templates.build("small", tmp_path, wait=False)
            steps = (line.step for line in acme.builds.log(begun.id, follow=True))
            assert "line 3" in steps
            installation.kill(service)
            installation.wait_ready()
            with pytest.raises(errors.TemplateBuildFailedError, match="A service stopped"):
                acme.builds.wait(begun.id, on_log=print)
            no_sandbox_is_left(product)
        assert cached_steps(acme.builds.log(begun.id)) == ["line 2"]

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


def test_a_shared_template_serves_the_scopes_below_from_a_pool(product, tmp_path):
    installation = product.installation
    (tmp_path / "Dockerfile").write_text(
        "FROM template:base\nRUN curl -fsSo /fetched https://api.test/\nENV READY=yes\n"
    )
    with installation.killed("scheduler"):
        installation.configure({"scheduler": {"pool_size": 1}})
    build(product.client, "tools", tmp_path, allow=["api.test"], shared=True)
    with client_in(product, "tenant") as tenant:
        with pytest.raises(errors.PermissionDeniedError):
            tenant.templates.delete("tools")

        def from_pool():
            with Sandbox.create("tools", client=tenant) as box:
                facts = "id -un; echo $READY; ls /fetched; sudo touch /new && echo written"
                assert box.run(facts).stdout == "user\nyes\n/fetched\nwritten\n"
                return box.info.from_pool

        wait_for(from_pool, "a warm sandbox")
    product.cli("template", "rm", "tools")
    machines = installation.home.state("vmm") / "machines"
    wait_for(lambda: not list(machines.iterdir()), "the pool to be emptied")


def test_a_step_uses_a_secret_unseen_and_no_cache_runs_it_again(product, tmp_path):
    value = "value-for-the-build"
    product.client.secrets.set("BUILD", value, hosts=["api.test"])
    step = 'curl -fso out https://api.test/ -H "Authorization: Bearer $BUILD" && echo "got $BUILD"'
    (tmp_path / "Dockerfile").write_text(f"FROM template:base\nRUN {step}\nRUN exit 7\n")

    def log(*options):
        rights = ("--allow", "api.test", "--secret", "BUILD")
        return product.cli("template", "build", "own", tmp_path, *rights, *options, check=False)

    first = log().stderr
    assert "[line 2] got " in first and value not in first
    assert product.internet.ledger.saw(f"Bearer {value}")
    assert "[line 2] got " not in log().stderr
    assert "[line 2] got " in log("--no-cache").stderr


def test_steps_stay_under_the_ceiling_and_can_be_cancelled(product, tiny, tmp_path):
    (tmp_path / "Dockerfile").write_text(f"FROM {tiny}\nRUN echo begun; sleep 999\n")
    with client_in(product, "capped", "--allow", "docs.test") as client:
        message, _ = failure(client, "slow", tmp_path, login=LOGIN, allow=["api.test"])
        assert "allows more than" in message
        begun = client.templates.build("slow", tmp_path, login=LOGIN, allow="docs.test", wait=False)
        assert "begun" in (line.text for line in client.builds.log(begun.id, follow=True))
        product.cli("template", "cancel", begun.id)
        followed = product.cli("template", "logs", begun.id, check=False)
    assert followed.returncode and "cancelled" in followed.stderr and "begun" in followed.stdout
    no_sandbox_is_left(product)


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
    assert "over 64 MiB" in message
