"""One installation on the testbed's small internet, for the MCP server and the examples."""

import pytest

from tests.support.registry.official import official_images
from tests.support.size import size
from tests.support.testbed.product import product_on_small_internet


@pytest.fixture(scope="package")
def product(needs_vm):
    # Their packages come from Debian's archive, which the tests cannot reach once they are inside.
    images = official_images()
    templates = size(usual=("base",), full=("base", "data", "browser", "docker"))
    with product_on_small_internet(templates) as shared:
        shared.internet.hub.publish(images)
        token = shared.internet.git.token
        shared.cli("secret", "set", "GIT_TOKEN", "--host", "git.test", input=token)
        yield shared


@pytest.fixture(scope="package")
def installation(product):
    return product.installation


@pytest.fixture(autouse=True)
def entered(installation):
    with installation.entered():
        yield
