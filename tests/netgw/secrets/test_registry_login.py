"""A token that a bound registry issued is no credential of the guest's own."""

import json

import pytest
import urllib3

from tests.support.testbed.messages import Response
from tests.support.testbed.token_server import token_host


@pytest.fixture
def registry(rig):
    def answer(asked, _):
        if asked.path in ("/auth", "/file"):
            token = f"from{asked.path}-{asked.method}"
            return Response(json.dumps({"token": token, "expires_in": 300}).encode() + b"\n")
        if asked.header("authorization"):
            return Response(b"{}")
        challenge = f'Bearer realm="{server.origin}/auth",service="registry"'
        return Response(status=401, headers={"WWW-Authenticate": challenge})

    with token_host(rig.internet) as server:
        server.tamper = answer
        yield server


def test_only_a_token_from_the_registry_s_own_endpoint_passes(registry, holding, web):
    box = holding(registry.origin, "docs.test", hosts=[registry.origin, "docs.test"])
    login = urllib3.make_headers(basic_auth=f"me:{box.placeholder}")

    def token(path, method="GET", body=None):
        return web.request(method, registry.origin + path, body, headers=login).json()["token"]

    def status(token, origin=registry.origin):
        bearer = {"Authorization": f"Bearer {token}"}
        return web.request("GET", f"{origin}/v2/a/manifests/1", headers=bearer).status

    assert status(token("/auth")) == 403
    assert web.request("GET", f"{registry.origin}/v2/").status == 401
    issued = token("/auth?scope=repository:a:pull")
    assert status(issued) == 200
    assert status(issued, "https://docs.test") == 403
    for other in ("mine", token("/file"), token("/auth", "POST", b"password=mine")):
        assert status(other) == 403
