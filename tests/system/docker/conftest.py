"""One installation on the testbed's small internet, whose Docker Hub has two images."""

import pytest

from tests.support.registry.official import official_images
from tests.support.testbed.product import product_on_small_internet


@pytest.fixture(scope="package")
def images(needs_vm):
    return official_images()


@pytest.fixture(scope="package")
def product(images):
    with product_on_small_internet(("base", "docker")) as shared:
        shared.internet.hub.publish(images)
        yield shared


@pytest.fixture(scope="module", autouse=True)
def entered(product):
    with product.installation.entered():
        yield
