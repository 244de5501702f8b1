"""E2B's real clients against one installation, in a namespace whose only hosts are the testbed's.

A test that takes `client`, or is a `scenario`, runs under each Python client. To choose some:
`@pytest.mark.clients("old-sync", "new-async")`.
"""

from contextlib import closing
from functools import partial

import pytest

from tests.support.e2b_clients.environments import install_all
from tests.support.e2b_clients.running import Interpreter, PythonClient, run_javascript
from tests.support.registry import images, server
from tests.support.size import size
from tests.support.testbed import addresses
from tests.support.testbed.product import product_on_small_internet

CLIENTS = ("old-sync", "old-async", "new-sync", "new-async")


def pytest_generate_tests(metafunc):
    if "client" in metafunc.fixturenames:
        chosen = metafunc.definition.get_closest_marker("clients")
        metafunc.parametrize("client", chosen.args if chosen else CLIENTS, indirect=True)


@pytest.fixture(scope="session")
def product(needs_vm):
    install_all()
    with product_on_small_internet(size(usual=("base",), full=("base", "dev"))) as shared:
        yield shared


@pytest.fixture(scope="session")
def installation(product):
    return product.installation


@pytest.fixture
def http(installation):
    """Plain HTTP with the root key. While a test has it, `product.client` works too."""
    with installation.entered():
        yield installation.http


@pytest.fixture(scope="session")
def interpreters(installation):
    with (
        closing(Interpreter(installation, "old")) as old,
        closing(Interpreter(installation, "new")) as new,
    ):
        yield {"old": old, "new": new}


@pytest.fixture
def client(request, interpreters, installation):
    version, form = request.param.split("-")
    return PythonClient(interpreters[version], version == "old", form == "async")


@pytest.fixture
def javascript(installation):
    return partial(run_javascript, installation)


@pytest.fixture(scope="session")
def glibc(needs_download):
    """Made before any test enters the namespace, from which Debian's archive is out of reach."""
    return images.glibc_layer()


@pytest.fixture(scope="session")
def registry(product):
    """It hands out tokens, as Docker Hub does."""
    internet = product.internet
    internet.resolver.point(server.HOST, [addresses.API])
    with server.registry(internet.hosts, internet.web.authority, tokens=True) as running:
        yield running


@pytest.fixture(scope="session")
def sandbox_id(installation):
    """A running sandbox that tests share through `Sandbox.connect`. Leave it running."""
    with installation.entered():
        created = installation.http.post("/sandboxes", json={"templateID": "base", "timeout": 3600})
    return created.raise_for_status().json()["sandboxID"]


@pytest.fixture
def inside(http, sandbox_id):
    """Makes an in-sandbox request by hand, with the shared sandbox's token."""
    connected = http.post(f"/sandboxes/{sandbox_id}/connect", json={"timeout": 3600})
    token = {"x-access-token": connected.raise_for_status().json()["envdAccessToken"]}

    def request(method, path, headers=None, stream=False, **options):
        send = http.stream if stream else http.request
        return send(method, path, headers=token | (headers or {}), **options)

    return request
