"""The registry in a build's sandbox, with a stand-in for the host."""

import re
from functools import partial
from types import SimpleNamespace

import httpx
import pytest

from caisson_vmm.builds.in_guest import BASE_IMAGE, host, relay


@pytest.fixture
def asked(monkeypatch, request):
    """Gives what was asked for, a way to ask the relay, and its source policy."""
    names = []

    def call(_, name):
        names.append(name)
        return {"digest": "sha256:0"}, b"{}"

    monkeypatch.setattr(host, "call", call)
    monkeypatch.setattr(relay, "_PORT", 0)
    disks = SimpleNamespace(has=lambda _: False, manifest=lambda name: call("", name))
    with relay.Relay(disks, getattr(request, "param", None)) as server:
        base = f"http://127.0.0.1:{server.server_port}/v2"
        yield (
            names,
            lambda path: httpx.get(f"{base}/{path}", trust_env=False).status_code,
            partial(convert, server.source_policy()),
        )
        server.shutdown()


def convert(policy, image):
    """As BuildKit applies a source policy: the first rule that matches, until none does."""
    name = f"docker-image://{image}"
    for _ in range(3):
        matching = (x for x in policy["rules"] if re.match(x["selector"]["identifier"], name))
        if not (rule := next(matching, None)):
            return name.removeprefix("docker-image://")
        target = re.sub(r"\$\{(\d)\}", r"\\\1", rule["updates"]["identifier"])
        name = re.sub(rule["selector"]["identifier"], target, name)
    raise AssertionError("The rules never end.")


@pytest.mark.parametrize("name", ["docker.io/library/debian", "10.0.0.1:5000/p1/app", "r:1/a"])
def test_only_the_source_policys_path_reaches_the_host(asked, name):
    names, get, converted = asked
    _, token, path = converted(name).split("/", 2)
    assert [get(f"{guess}{path}/manifests/1") for guess in ("", "0" * 32 + "/")] == [404, 404]
    assert not names
    assert get(f"{token}/{path}/manifests/1") == 200 and names == [f"{name}:1"]
    assert relay.with_real_names(f"no {converted(name)}") == f"no {name}"


PIN = "sha256:" + "a" * 64


@pytest.mark.parametrize(
    ("asked", "same", "other"),
    [(["a.test/app", "1"], ":1", ":2"), (["a.test/app", PIN], f":1@{PIN}", ":1")],
    indirect=["asked"],
)
def test_only_the_image_on_the_new_disk_is_taken_from_it(asked, same, other):
    names, get, converted = asked
    for version in (same, other):
        path, _, tag = converted(f"a.test/app{version}").partition("/")[2].partition(":")
        assert get(f"{path}/manifests/{tag}") == 200
    assert names == [BASE_IMAGE, f"a.test/app{other}"]
