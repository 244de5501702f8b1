"""Containers and build steps trust the gateway with no flag, and no image keeps its root."""

import io
import json
import tarfile

import pytest

from caisson_guest import containers
from caisson_guest.model import paths
from tests.support.size import only_full
from tests.system.docker.commands import sh

pytestmark = [pytest.mark.slow, only_full]

FETCH = "curl -sS https://api.test/"
HELLO = "hello from api.test"
# The sandbox's own curl, and Debian's tool for roots with one public root, but no bundle.
BARE_IMAGE = f"""set -e
mkdir -p /tmp/bare; cd /tmp/bare; mkdir -p usr/bin usr/lib usr/lib64 etc tmp root home/app
ln -s usr/bin bin; ln -s usr/lib lib; ln -s usr/lib64 lib64; chmod 1777 tmp
cp {paths.AGENT}/usr/bin/busybox usr/bin
for name in sh env cat sed find sort wc mktemp basename readlink ln rm mv cp chmod sleep; do
    ln -s busybox usr/bin/$name
done
public=mozilla/ISRG_Root_X1.crt
cp --parents -L /usr/bin/curl /usr/bin/openssl /usr/sbin/update-ca-certificates \\
    /usr/share/ca-certificates/$public .
cp --parents -L $(ldd /usr/bin/curl | grep -o '/[^ ]*' | sed 's,^/lib,/usr/lib,') .
echo $public > etc/ca-certificates.conf
printf '%s\\n' root:x:0:0::/root:/bin/sh app:x:1000:1000::/home/app:/bin/sh > etc/passwd
printf '%s\\n' root:x:0: app:x:1000: > etc/group
chown 1000 home/app
tar -c . | docker import - bare
"""


@pytest.fixture(scope="module")
def box(product):
    with product.sandbox("docker", allow=["api.test"]) as box:
        sh(box, BARE_IMAGE, user="root")
        yield box


def build(box, tag, dockerfile):
    """The files of the layers that it adds."""
    box.files.write(f"{tag}/Dockerfile", dockerfile)
    sh(box, f"docker build -t {tag} {tag}")
    folders = "{{.GraphDriver.Data.UpperDir}}:{{.GraphDriver.Data.LowerDir}}"
    *added, _bare = sh(box, f"docker inspect -f {folders} {tag}").split(":")
    layers = []
    for folder in reversed(added):
        sh(box, ["tar", "-cf", "/tmp/layer.tar", "-C", folder, "."], user="root")
        with tarfile.open(fileobj=io.BytesIO(box.files.read("/tmp/layer.tar"))) as archive:
            layers.append(
                {
                    each.name[1:]: archive.extractfile(each).read() if each.isreg() else None
                    for each in archive
                    if each.name != "."
                }
            )
    return layers


def test_a_container_trusts_the_gateway_while_it_runs(box):
    box.files.write(containers.MORE_VARIABLES, json.dumps({"A": "1", "B": "2"}), user="root")
    try:
        sh(box, "docker run -d --init --name one --read-only -u app -e B=own bare sleep 9999")
        # With no variable, it is the system's store that curl reads.
        script = f'{FETCH}; echo; env -i {FETCH}; echo " $A $B"; cat $NODE_EXTRA_CA_CERTS'
        said = sh(box, ["docker", "exec", "one", "sh", "-c", script])
    finally:
        box.files.remove(containers.MORE_VARIABLES, user="root")
    assert said == f"{HELLO}\n{HELLO} 1 own\n" + sh(box, "cat $NODE_EXTRA_CA_CERTS")
    changes = sh(box, "docker kill one > /dev/null; docker diff one")
    assert "caisson" not in changes and "/etc/ssl" not in changes


def test_without_the_wrapper_it_does_not(box):
    link = "/usr/local/sbin/runc"
    sh(box, ["ln", "-sf", containers.RUNC, link], user="root")
    try:
        result = box.run(f"docker run --rm bare {FETCH}", timeout=600)
    finally:
        sh(box, ["ln", "-sf", containers.PROGRAM, link], user="root")
    assert "curl: (77)" in result.stderr or "curl: (60)" in result.stderr


def test_build_steps_trust_it_and_their_layers_keep_nothing_of_it(box):
    dockerfile = f"""FROM bare
        RUN update-ca-certificates --fresh && env -i {FETCH} > /first
        USER app
        RUN {FETCH} > /tmp/second"""
    first, second = build(box, "built", dockerfile)
    assert first["/first"] == second["/tmp/second"] == HELLO.encode()
    assert not [name for name in first if "caisson" in name.lower()]
    public = box.files.read("/usr/share/ca-certificates/mozilla/ISRG_Root_X1.crt")
    assert first["/etc/ssl/certs/ca-certificates.crt"].strip() == public.strip()
    assert len([name for name in first if name.endswith(".0")]) == 1
    # The folders are runc's own mount points.
    assert second.keys() - {"/etc", "/proc", "/sys", "/dev"} == {"/tmp", "/tmp/second"}
    assert "CA_" not in sh(box, "docker inspect built")


def test_a_container_runs_even_if_it_cannot_be_given_the_root(box):
    box.files.write(containers.MORE_VARIABLES, "not JSON", user="root")
    try:
        result = box.run("docker run --rm bare sh -c 'echo /etc/c*'", timeout=600)
    finally:
        box.files.remove(containers.MORE_VARIABLES, user="root")
    assert result.stdout == "/etc/ca-certificates.conf\n"
    assert "will not trust the gateway" in result.stderr


def test_a_step_that_fails_gives_its_status(box):
    box.files.write("failing/Dockerfile", "FROM bare\nRUN exit 7")
    assert "exit code: 7" in box.run("docker build failing", timeout=900).stderr


def test_the_older_builder_keeps_nothing_either(box):
    box.files.write("older/Dockerfile", f"FROM bare\nRUN {FETCH} > /fetched")
    sh(box, "docker build -t older older", env={"DOCKER_BUILDKIT": "0"})
    names = sh(box, "docker export $(docker create older sh) | tar -t")
    assert "fetched" in names and "caisson" not in names and "etc/ssl" not in names


def test_compose(box):
    box.files.write("stack/compose.yaml", f"services: {{one: {{image: bare, command: '{FETCH}'}}}}")
    assert HELLO in sh(box, "cd stack; docker compose up --exit-code-from one")
