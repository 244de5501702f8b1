"""One installation on the testbed's small internet, which has a registry too."""

import pytest

from tests.support.registry import images, server
from tests.support.testbed import addresses
from tests.support.testbed.product import product_on_small_internet


@pytest.fixture(scope="package")
def product(needs_vm):
    with product_on_small_internet(("base", "docker")) as shared:
        yield shared


@pytest.fixture(scope="package")
def installation(product):
    return product.installation


@pytest.fixture(autouse=True)
def entered(installation, registry, glibc, musl):
    """Last, since the others may need Debian's archive."""
    with installation.entered():
        yield


@pytest.fixture(scope="package")
def registry(product):
    internet = product.internet
    internet.resolver.point(server.HOST, [addresses.API])
    internet.resolver.point("intranet.test", [addresses.INTRANET])
    with server.registry(internet.hosts, internet.web.authority, names=["intranet.test"]) as one:
        yield one


@pytest.fixture(scope="package")
def glibc():
    return images.glibc_layer()


@pytest.fixture(scope="package")
def musl():
    return images.musl_layer()


@pytest.fixture(scope="package")
def tiny(registry, musl):
    return registry.push("tiny:latest", images.Image([musl]))
