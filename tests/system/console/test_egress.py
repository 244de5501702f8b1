"""What the lists of refusals and records say, and the rules that can be made from them."""

import re

import pytest
from playwright.sync_api import expect

from caisson import Policy, Rule
from tests.support.size import only_full
from tests.system.console.test_gateway import fetch
from tests.system.console.visitor import SCREENSHOTS


@pytest.fixture
def own(tenants_box, admin):
    """Its Egress tab is open."""
    admin.go(f"sandboxes/{tenants_box.id}/egress")
    yield tenants_box
    tenants_box.set_policy(allow=[])


def refusal(visitor, host):
    row = visitor.card("Refused hosts").get_by_role("listitem").filter(has_text=host)
    row.scroll_into_view_if_needed()
    return row


def test_a_refusal_says_what_would_happen_now(product, admin):
    product.client.secrets.set("GONE", "a-value-that-goes", hosts=["api.test"])
    with product.sandbox(allow=["api.test", "expired.test"], secrets=["GONE"]) as box:
        product.client.secrets.delete("GONE")
        use = '-H "Authorization: Bearer $GONE"'
        assert fetch(box, "https://api.test/", use) == "403"
        box.run("curl https://a.wild.test/; curl https://expired.test/")
        admin.go(f"sandboxes/{box.id}/egress")
        expect(refusal(admin, "api.test")).to_contain_text(
            "Still refused. The secret GONE was revoked."
        )
        expect(admin.button("Allow a.wild.test")).to_be_visible()
        failure = admin.row("https://expired.test")
        expect(failure).to_contain_text("certificate")
        expect(failure).to_contain_text(re.compile(r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"))
        admin.page.screenshot(path=SCREENSHOTS / "refusals.png")

        admin.fill("Search by host, path, secret or reason", "A.WILD")
        expect(admin.row("expired.test").filter(has_text="https")).to_have_count(0)
        box.set_policy(allow=["*.wild.test"])
        expect(refusal(admin, "a.wild.test")).to_contain_text("Now allowed")
        expect(refusal(admin, "a.wild.test").get_by_role("button")).to_have_count(0)


def test_one_rule_allows_another_port_and_rules_narrow_and_deny(own, admin):
    fetch(own, "https://notes.test:8443/")
    admin.choose("Choose a port or paths notes.test")
    admin.answer("Add", {"Port": "8443", "Methods": "get", "Path prefixes": "/open"})
    expect(refusal(admin, "notes.test")).to_contain_text("Now allowed")
    admin.choose("Add a rule")
    admin.page.get_by_label("Effect").select_option("Deny")
    admin.answer("Add", {"Host": "notes.test", "Path prefixes": "/open/not"})
    paths = ("open/a", "open/not", "shut")
    answers = [fetch(own, f"https://notes.test:8443/{each}") for each in paths]
    assert answers == ["200", "403", "403"]


def test_under_a_tightened_ceiling_rules_still_come_and_go(product, own, admin):
    own.set_policy(allow=["one.test", "two.test"])
    product.client.scopes.set("lab", ceiling=Policy(allow=[Rule(host="wiki.test")]))
    try:
        fetch(own, "https://wiki.test/")
        admin.choose("Allow wiki.test")
        expect(admin.button("Undo wiki.test")).to_be_visible()
        admin.choose("Remove allow rule one.test")
        expect(admin.row("one.test")).to_have_count(0)
        assert [rule.host for rule in own.refresh().policy.allow] == ["two.test", "wiki.test"]
    finally:
        product.client.scopes.set("lab", clear_ceiling=True)


@only_full
def test_old_records_are_found_and_the_newest_refusal_can_be_allowed(product, admin):
    with product.sandbox(allow=["api.test"]) as box:
        box.run("curl -s 'http://n[1-215].many.test/'")
        admin.go(f"sandboxes/{box.id}/egress")
        hosts = admin.card("Refused hosts").locator(".host")
        expect(hosts.first).to_have_text("n215.many.test")
        fetch(box, "http://newest.test/")
        expect(admin.button("Allow newest.test")).to_be_attached()
        expect(hosts.first).to_have_text("n215.many.test")
        admin.button("Newest first").click()
        expect(hosts.first).to_have_text("newest.test")

        box.run("curl -s 'http://api.test/[1-2100]' > /dev/null", check=True)
        expect(admin.row("api.test/2100")).to_be_visible()
        expect(admin.main).to_contain_text("The newest 200 records.")
        admin.button("Show more").click()
        expect(admin.main.locator("tbody tr")).to_have_count(400)
        admin.page.reload()
        admin.page.get_by_role("searchbox").fill("N7.many")
        expect(admin.main.locator("tbody tr").first).to_contain_text("n7.many.test")
        expect(hosts).to_have_text(["n7.many.test"])
