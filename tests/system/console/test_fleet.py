"""Templates, workers and pools."""

import re

from playwright.sync_api import expect

from caisson import Sandbox
from tests.support.size import only_full
from tests.system.console.visitor import SCREENSHOTS


def test_templates_are_listed_and_prepared(product, box, admin):
    admin.press("g", "t")
    names = [template.name for template in product.client.templates.list()]
    expect(admin.main.locator("tbody strong")).to_have_text(names)
    admin.choose("Prepare base")
    admin.answer("Prepare")
    expect(admin.notice("base is ready.")).to_be_visible()
    expect(admin.main.locator(".chip")).to_have_text(["1 CPU · 512 MiB"])


def test_a_failed_build_says_so_and_its_row_means_its_own_template(product, admin):
    """Builds that are never started make the two templates, which spares two boots."""
    product.client.scopes.create("shop")
    http = product.installation.http
    own, shops = (
        http.post("/v1/builds", json={"template": "app", "scope": scope}).json()["build"]
        for scope in ("", "shop")
    )
    failed = product.client.builds.cancel(shops["id"])
    admin.press("g", "t")
    expect(admin.row("shop")).to_contain_text(f"build failed{failed.error}")
    expect(admin.row("waiting")).to_contain_text("app")
    expect(admin.main.get_by_role("button", name=re.compile("(Start|Prepare) app"))).to_have_count(
        0
    )
    admin.page.screenshot(path=SCREENSHOTS / "failed-build.png")
    admin.choose("Delete app in shop")
    admin.answer("Delete")
    assert [each.id for each in product.client.templates.list() if each.id] == [own["template_id"]]
    product.client.templates.delete(own["template_id"])


@only_full
def test_any_tag_starts_and_its_sandbox_and_pool_have_its_name(product, admin):
    product.client.templates.build("site", template="base", tags=["v1", "v2"])
    admin.press("g", "t")
    admin.choose("Start site in /")
    admin.dialog.get_by_label("Template").select_option("site:v2 in /")
    admin.answer("Create", {"Labels": "job=site"})
    expect(admin.main.locator(".page-head")).to_contain_text("site:v2 · ")
    admin.go("workers")
    expect(admin.row("site:v1")).to_contain_text("1 CPU")
    assert " site:v2 " in product.cli("ls").stdout
    for each in Sandbox.list(labels={"job": "site"}, client=product.client):
        each.delete()
    product.client.templates.delete("site")


def test_a_worker_shows_its_load_and_pools_and_is_drained(product, box, admin):
    (worker,) = product.client.workers.list()
    admin.press("g", "w")
    card = admin.card(worker.id)
    for text in ("online", worker.driver, f"{worker.used_cpus} promised"):
        expect(card).to_contain_text(text)
    expect(card.locator("tbody tr").filter(has_text="base")).to_contain_text("1 of 1")

    admin.choose(f"Drain {worker.id}")
    admin.answer("Drain")
    expect(card).to_contain_text("draining")
    assert product.client.workers.list()[0].draining
    admin.choose(f"Undrain {worker.id}")
    expect(card).not_to_contain_text("draining")
    assert not product.client.workers.list()[0].draining

    with product.without("netgw"):
        expect(card).to_contain_text("It cannot start VMs. Its netgw")
    expect(card).not_to_contain_text("unhealthy")

    with product.without("vmm"):
        expect(card).to_contain_text("offline")
    expect(card).to_contain_text("online")
