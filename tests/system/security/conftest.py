import pytest

from tests.support.testbed.product import product_on_small_internet


@pytest.fixture(scope="package")
def shared_product(needs_vm):
    with product_on_small_internet() as product:
        yield product


@pytest.fixture(scope="module")
def product(shared_product):
    """The tests run in the product's namespace, so they have no route out either."""
    with shared_product.internet.worker.entered():
        yield shared_product


@pytest.fixture(scope="module")
def internet(product):
    return product.internet
