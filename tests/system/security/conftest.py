import pytest

from tests.support.testbed.product import product_on_small_internet


@pytest.fixture(scope="package")
def shared_product():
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


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Shows what the services complained of beside a failure."""
    report = yield
    if report.failed and (product := getattr(item, "funcargs", {}).get("shared_product")):
        report.sections.append(("services' logs", product.installation.complaints()))
    return report
