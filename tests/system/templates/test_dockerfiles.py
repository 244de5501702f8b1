"""Dockerfiles, built by BuildKit in real VMs. Each run of it is slow, so each test checks much."""

import json
import subprocess
from contextlib import suppress

import pytest

from caisson import errors
from caisson_proto.vmm.v1.storage_pb2 import BaseRecord
from tests.support.installation import wait_for
from tests.support.registry.images import Image, digest, entry, folder, tar
from tests.support.registry.server import ADDRESS, BASIC, LOGIN
from tests.support.size import only_full, size
from tests.system.templates.building import (
    CACHED,
    build,
    cached_steps,
    client_in,
    failure,
    no_sandbox_is_left,
)

DOCKERFILE = """\
# syntax=docker/dockerfile:1
arg IMAGE
from --platform=linux/x86_64 ${IMAGE} as tools
user root
copy <<EOF /tool
#!/bin/sh
echo tool ran
EOF
run --mount=type=cache,target=/cache --mount=type=bind,source=src,target=/src <<EOF
cat /src/deep/page >> /cache/pages
cp /cache/pages /pages
EOF

from ${IMAGE} as app
ARG FLAVOUR=plain
env PATH="/opt/tools:$PATH" \\
    # A comment in the middle of an instruction.
    MOTTO='cost $5'
user root
workdir data
run head -c 8 /dev/urandom | xxd -p > stamp \\
    && echo "flavour $FLAVOUR in ${BASH:+bash}" \\
    && wget -qO /dev/null http://api.test/ && echo reached \\
    && ! wget -qO /dev/null http://docs.test/; sleep 999 &
copy --from=tools --chown=app --chmod=750 /tool /opt/tools/tool
copy --from=tools /pages ./
copy src/ absent* ./
add bundle.tar /unpacked/
user app:50
healthcheck --interval=5s cmd wget -qO /dev/null http://127.0.0.1:8080/stamp
cmd ["httpd", "-f", "-p", "8080"]

from app
run exit 9
"""


def write(folder, dockerfile, newline=None):
    (folder / "Dockerfile").write_text(dockerfile, newline=newline)
    return folder


def said(lines):
    return "\n".join(line.text for line in lines) + "\n"


def built_bases(installation):
    records = (installation.home.state("vmm") / "bases").glob("*/record")
    with suppress(FileNotFoundError):
        names = (BaseRecord.FromString(record.read_bytes()).template for record in records)
        return {name for name in names if name.startswith("@")}
    return {"one that is just going"}


@pytest.fixture(scope="module")
def app_image(registry, glibc):
    accounts = b"root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/srv:/bin/sh\n"
    layer = tar(entry("etc/passwd", accounts), folder("srv", uid=1000, gid=1000))
    defaults = {
        "Env": ["PATH=/usr/bin", "COLOUR=a=b"],
        "User": "app",
        "WorkingDir": "/srv",
        "Shell": ["/bin/bash", "-c"],
        "Entrypoint": ["sh", "-c", 'echo entered > /srv/entry; exec "$@"', "sh"],
    }
    foreign = Image([b"other"], {}, "arm64")
    return registry.push("team/app:1", foreign, Image([glibc, layer], defaults))


def test_a_dockerfile_on_a_private_image_is_built_cached_and_rebuilt(product, app_image, tmp_path):
    client, installation = product.client, product.installation
    earlier = built_bases(installation)
    context, docker = tmp_path / "app", tmp_path / "docker"
    (context / "src/deep").mkdir(parents=True)
    write(context, DOCKERFILE)
    (context / ".dockerignore").write_text("src\n")
    (context / "Dockerfile.dockerignore").write_text("**/*.key\r\n")
    (context / "src/deep/page").write_text("one,")
    (context / "src/deep/private.key").touch()
    (context / "bundle.tar").write_bytes(tar(entry("inside", uid=7, mode=0o640)))
    docker.mkdir()
    (docker / "config.json").write_text(json.dumps({"auths": {ADDRESS: {"auth": BASIC[6:]}}}))

    built = product.cli(
        *("template", "build", "app", context, "--allow", "api.test", "--target", "app"),
        *("--build-arg", f"IMAGE={app_image}", "--build-arg", "FLAVOUR=mint"),
        env={"DOCKER_CONFIG": str(docker)},
    )
    assert " flavour mint in bash\n" in built.stderr and " reached\n" in built.stderr
    assert "bad address 'docs.test'" in built.stderr and CACHED not in built.stderr
    listed = json.loads(product.cli("template", "ls", "--json").stdout)
    (tag,) = next(each["tags"] for each in listed if each["name"] == "app")
    assert (tag["name"], tag["build_id"]) == ("default", built.stdout.strip())

    arguments = {"IMAGE": app_image, "FLAVOUR": "mint"}
    again = {"login": LOGIN, "build_args": arguments, "target": "app", "allow": ["api.test"]}
    lines = build(client, "app", context, **again)
    assert cached_steps(lines) == ["dockerfile", "finalize"]
    assert "#" not in said(lines) and "Booting" not in said(lines)

    old = product.sandbox("app")
    facts = 'id -un; pwd; echo "$COLOUR|$MOTTO|$PATH|$FLAVOUR"; tool; ls deep; pidof sleep'
    assert old.run(f"{facts}; cat /srv/entry").stdout.split("\n") == [
        *("app", "/srv/data", "a=b|cost $5|/opt/tools:/usr/bin|", "tool ran", "page", "entered", "")
    ]
    owners = old.run("stat -c %u:%a /opt/tools/tool deep/page /unpacked/inside").stdout
    assert owners.split() == ["1000:750", "0:644", "7:640"]
    assert (old.run("id -G").stdout, old.run("id -un", user="user").stdout) == ("50\n", "user\n")
    served = "wget -qO- http://127.0.0.1:8080/stamp"
    stamp = old.run(served).stdout
    assert len(stamp) == 17
    snapshot = old.snapshot()

    if size(usual=False, full=True):
        # Of the same size, and an upload has no times.
        (context / "src/deep/page").write_text("two,")
        assert "reached\n" not in said(build(client, "app", context, **again))
        # The cache is no way around the login.
        message, _ = failure(client, "app", context, **again | {"login": (LOGIN[0], "wrong")})
        assert "answered 401" in message and "[line " in message
        with product.sandbox("app") as new:
            assert new.run(f"cat deep/page pages; {served}").stdout == f"two,one,two,{stamp}"

    client.templates.delete("app")
    with pytest.raises(errors.TemplateNotFoundError):
        product.sandbox("app")
    wait_for(lambda: built_bases(installation) <= earlier, "the template's bases to go")
    assert old.run("cat deep/page").stdout == "one,"
    old.delete()
    with product.sandbox(snapshot.id) as restored:
        assert restored.run(f"{served}; id -un; pwd").stdout == f"{stamp}app\n/srv/data\n"

    no_sandbox_is_left(product)
    for text in (LOGIN[1], BASIC.split()[1]):
        found = ["grep", "-rlaF", text, installation.home.path, "--exclude-dir=bases"]
        assert subprocess.run(found, capture_output=True, text=True).stdout == ""


@only_full
def test_a_step_on_a_template_uses_a_secret_unseen_and_fails_with_its_line(product, tmp_path):
    value = "value-for-the-build"
    product.client.secrets.set("BUILD", value, hosts=["api.test"])
    write(
        tmp_path,
        """FROM template:base
        RUN --mount=type=secret,id=build test "$(cat /run/secrets/build)" = "$BUILD" \\
            && curl -fso out https://api.test/ -H "Authorization: Bearer $BUILD" && echo got $BUILD
        RUN echo going; exit 7""",
        newline="\r\n",
    )
    rights = {"allow": "api.test", "secrets": ["BUILD"]}
    message, lines = failure(product.client, "own", tmp_path, **rights)
    assert message.endswith(
        "[line 4]. The command ended with status 7. Its output ends with:\ngoing"
    )
    assert value not in said(lines) and product.internet.ledger.saw(f"Bearer {value}")


@only_full
def test_steps_stay_under_the_ceiling_and_can_be_cancelled(product, tiny, tmp_path):
    write(tmp_path, f"FROM {tiny}\nRUN echo begun; sleep 999\n")
    with client_in(product, "capped", "--allow", "docs.test") as client:
        message, _ = failure(client, "slow", tmp_path, login=LOGIN, allow=["api.test"])
        assert "allows more than" in message
        begun = client.templates.build("slow", tmp_path, login=LOGIN, allow="docs.test", wait=False)
        assert any(x.text.endswith(" begun") for x in client.builds.log(begun.id, follow=True))
        product.cli("template", "cancel", begun.id)
        followed = product.cli("template", "logs", begun.id, check=False)
    assert followed.returncode and "cancelled" in followed.stderr
    no_sandbox_is_left(product)


@only_full
def test_finished_steps_outlive_a_failure_unless_the_cache_is_off(product, tiny, musl, tmp_path):
    pinned = f"{tiny}@{digest(Image([musl]).manifest)}"
    write(tmp_path, f"FROM {pinned}\nRUN echo one ran\nRUN exit 7\n")

    def ran(**options):
        _, lines = failure(product.client, "twice", tmp_path, login=LOGIN, **options)
        return any(line.text.endswith(" one ran") and "RUN" not in line.text for line in lines)

    assert [ran(), ran(), ran(no_cache=True)] == [True, False, True]
    # BuildKit has all of the image, and could do without the registry.
    assert "answered 401" in failure(product.client, "twice", tmp_path)[0]


@only_full
def test_templates_hand_down_their_files_user_and_start_command(product, tiny, tmp_path):
    client = product.client
    build(client, "parent:v1", image=tiny, login=LOGIN, start="httpd -f -p 8080 -h /srv")
    write(
        tmp_path,
        """ARG TAG=v1
        FROM template:parent:$TAG
        COPY --from=template:base /etc/debian_version /srv/
        ADD http://api.test/ /srv/added
        """,
    )
    for _ in range(2):  # What a URL gives may have changed.
        assert "dockerfile" not in cached_steps(build(client, "child", tmp_path, allow="api.test"))
    with product.sandbox("child") as box:
        page = "wget -qO- http://127.0.0.1:8080"
        wait_for(lambda: box.run(f"{page}/debian_version").stdout.startswith("13."), "httpd")
        assert box.run("id -un; cat /srv/added").stdout == "root\nhello from api.test"

    build(client, "tools", write(tmp_path, "FROM template:base\nRUN id -un > /who\nENV A=b\n"))
    with product.sandbox("tools") as box:
        facts = "cat /who; id -un; pwd; echo $A ${PATH%%:*}; sudo id -un"
        assert box.run(facts).stdout.split() == [
            *("root", "user", "/home/user", "b", "/home/user/.local/bin", "root")
        ]


@only_full
def test_an_image_with_no_shell_starts_its_command(product, tiny, tmp_path):
    text = f"""FROM scratch
        COPY --from={tiny} /usr/bin/busybox /busybox
        USER 65532:65532
        ENTRYPOINT ["/busybox", "sleep", "999"]
        """
    build(product.client, "bare", write(tmp_path, text), logins={ADDRESS: LOGIN})
    with product.sandbox("bare") as box:
        assert box.run(["/busybox", "id", "-u"]).stdout == "65532\n"
        assert "/busybox sleep 999" in box.run(["/busybox", "ps"]).stdout


@only_full
@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("FROM {tiny}\n\nRUNN true", ["[line 3]", "unknown instruction: RUNN"]),
        ("FROM {tiny}\nCOPY absent /", ["[line 2]", '"/absent": not found']),
        ("FROM {tiny}\nCOPY --chmod=u+x Dockerfile /", ["[line 2]", "Write the mode in octal"]),
        ("\nFROM template:absent", ["[line 2]", "no template 'absent'"]),
        ("\nFROM {tiny}-absent", ["[line 2]", "no such image"]),
        ("FROM {tiny}\nRUN tail /dev/zero", ["[line 2]", "ran out of its 512 MiB of memory"]),
        ("FROM {broken}\nRUN true", ["[line 1]", "Layer sha256:"]),
    ],
)
def test_a_bad_dockerfile_fails_with_its_line_and_cause(
    product, registry, tiny, tmp_path, text, named
):
    broken = registry.push("broken:1", Image([b"no archive" * 100]))
    write(tmp_path, text.format(tiny=tiny, broken=broken))
    message, _ = failure(product.client, "bad", tmp_path, login=LOGIN)
    assert all(each in message for each in named), message


@only_full
def test_a_build_has_memory_of_its_own_where_its_quota_has_room(product, tiny, tmp_path):
    write(tmp_path, f"FROM {tiny}\nRUN dd if=/dev/zero of=/dev/null bs=700M count=1 && exit 7\n")
    with product.without("scheduler"):
        product.installation.configure({"scheduler": {"build_memory_mib": 4096}})
    try:
        with client_in(product, "modest", "--max-memory", "3G") as client:
            message, lines = failure(client, "small", tmp_path, login=LOGIN, memory=128)
    finally:
        with product.without("scheduler"):
            product.installation.configure({"scheduler": {"build_memory_mib": 512}})
    assert "no room for a build with 1 CPU, 4096 MiB" in said(lines)
    assert "with 1 CPU, 2048 MiB" in said(lines) and "status 7" in message
