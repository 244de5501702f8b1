import pytest
from playwright.sync_api import expect

from tests.support.testbed.product import product_on_small_internet
from tests.system.console.visitor import Visitor, chromium


@pytest.fixture(scope="package")
def product(needs_vm):
    """The tests and their browser run in the product's namespace, which has no route out."""
    with pytest.MonkeyPatch.context() as patch:
        # A test waits for a silent worker to count as offline.
        patch.setenv("CAISSON_SCHEDULER_WORKER_TIMEOUT_SECONDS", "4")
        with product_on_small_internet(pool_size=1) as shared, shared.internet.worker.entered():
            yield shared


@pytest.fixture(scope="package")
def browser(product, needs_browser):
    with chromium() as shared:
        yield shared


@pytest.fixture(scope="package")
def box(product):
    """The sandbox that tests share. Leave it running."""
    product.client.secrets.set("API_TOKEN", "the-first-value", hosts=["api.test"], budget=50)
    return product.sandbox(
        allow=["api.test"], secrets=["API_TOKEN"], labels={"job": "shared"}, idle_pause="off"
    )


@pytest.fixture(scope="package")
def tenants_box(product):
    """A second one, in a scope whose ceiling and rate a test may set. Leave it running."""
    product.client.scopes.create("lab")
    return product.sandbox(scope="lab", labels={"job": "tenant"}, idle_pause="off")


@pytest.fixture
def shell(box, admin):
    admin.go(f"sandboxes/{box.id}/terminal")
    admin.await_prompt()
    return admin


@pytest.fixture
def visit(product, browser):
    """Opens a browser of its own. What it does is for the test to judge."""
    visitors = []

    def start(**options):
        visitors.append(Visitor(browser, product.installation.url, **options))
        return visitors[-1]

    yield start
    for visitor in visitors:
        visitor.context.close()


@pytest.fixture
def stranger(visit):
    """Not signed in."""
    visitor = visit()
    yield visitor
    visitor.check_conduct()


@pytest.fixture(scope="package")
def shared_tab(product, browser):
    visitor = Visitor(browser, product.installation.url)
    visitor.sign_in(product.installation.api_key)
    return visitor


@pytest.fixture
def admin(shared_tab):
    """Signed in, at the list of sandboxes. To sign out or choose a theme, use `stranger`."""
    shared_tab.page.bring_to_front()
    shared_tab.go("")
    expect(shared_tab.button("New sandbox")).to_be_visible()
    yield shared_tab
    shared_tab.step_away()
    shared_tab.check_conduct()
