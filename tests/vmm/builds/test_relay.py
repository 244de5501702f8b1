"""The registry in a build's sandbox, with a stand-in for the host."""

import re

import httpx
import pytest

from caisson_vmm.builds.in_guest import host, relay


@pytest.fixture
def asked(monkeypatch):
    """Gives what the host was asked, and a way to ask the relay."""
    names = []

    def call(_, name):
        names.append(name)
        return {"digest": "sha256:0"}, b"{}"

    monkeypatch.setattr(host, "call", call)
    monkeypatch.setattr(relay, "_PORT", 0)
    with relay.Relay(None) as server:
        base = f"http://127.0.0.1:{server.server_port}/v2"
        yield names, lambda path: httpx.get(f"{base}/{path}", trust_env=False).status_code
        server.shutdown()


def converted(image):
    """As BuildKit applies the source policy."""
    (rule,) = relay.SOURCE_POLICY["rules"]
    target = re.sub(r"\$\{(\d)\}", r"\\\1", rule["updates"]["identifier"])
    once = re.sub(rule["selector"]["identifier"], target, f"docker-image://{image}")
    assert not re.match(rule["selector"]["identifier"], once)
    return once.removeprefix("docker-image://")


@pytest.mark.parametrize("name", ["docker.io/library/debian", "10.0.0.1:5000/p1/app", "r:1/a"])
def test_only_the_source_policys_path_reaches_the_host(asked, name):
    names, get = asked
    _, token, path = converted(name).split("/", 2)
    assert [get(f"{guess}{path}/manifests/1") for guess in ("", "0" * 32 + "/")] == [404, 404]
    assert not names
    assert get(f"{token}/{path}/manifests/1") == 200 and names == [f"{name}:1"]
    assert relay.with_real_names(f"no {converted(name)}") == f"no {name}"
