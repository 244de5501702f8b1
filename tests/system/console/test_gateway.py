"""Egress and secrets. What got out is judged by what the test hosts received."""

from playwright.sync_api import expect

from caisson import Rule


def fetch(box, url, options=""):
    return box.run(f"curl -s -o /dev/null -w '%{{http_code}}' {options} {url}").stdout


def test_one_click_allows_a_refused_host_and_no_other(product, box, admin):
    admin.press("g", "e")
    expect(admin.card("Refused hosts")).to_be_visible()
    for host in ("docs.test", "wiki.test"):
        fetch(box, f"https://{host}/before-the-click")
    admin.button("Allow docs.test").click()
    expect(admin.button("Undo docs.test")).to_be_visible()
    expect(admin.row("Now allowed")).to_contain_text("docs.test")
    assert fetch(box, "https://docs.test/after-the-click") == "200"
    fetch(box, "https://wiki.test/after-the-click")
    assert [each.site for each in product.internet.ledger.marked("-the-click")] == ["docs.test"]
    assert [rule.host for rule in box.refresh().policy.allow] == ["api.test", "docs.test"]

    expect(admin.row("https://docs.test/after-the-click")).to_contain_text("allowed")
    admin.choose("Refused")
    expect(admin.row("https://docs.test/after-the-click")).to_have_count(0)
    admin.choose("Undo docs.test")
    expect(admin.button("Allow docs.test")).to_be_visible()
    fetch(box, "https://docs.test/after-the-undo")
    assert not product.internet.ledger.marked("after-the-undo")


def test_the_policy_is_edited_and_a_deny_rule_still_wins(box, admin):
    box.set_policy(allow=["api.test"], deny=[Rule(host="rival.test")])
    fetch(box, "https://rival.test/")
    admin.go(f"sandboxes/{box.id}/egress")
    admin.choose("Allow rival.test")
    expect(admin.notice("would not help")).to_be_visible()
    assert [rule.host for rule in box.refresh().policy.allow] == ["api.test"]

    # The operator's own rule does not beat the deny rule either, and is not the row's to undo.
    admin.choose("Add a rule")
    admin.answer("Add", {"Host": "rival.test"})
    refusal = admin.card("Refused hosts").get_by_role("listitem").filter(has_text="rival.test")
    expect(refusal).to_contain_text("Still refused")
    expect(refusal.get_by_role("button")).to_have_count(0)

    admin.choose("Remove deny rule rival.test")
    expect(refusal).to_contain_text("Now allowed")
    expect(refusal.get_by_role("button")).to_have_count(0)
    assert fetch(box, "https://rival.test/") == "200"
    box.set_policy(allow=["api.test"])


def test_a_secret_is_set_used_up_rotated_and_never_shown(product, admin):
    values, bodies = ("typed-into-the-form", "typed-at-rotation"), []
    secrets = "**/v1/secrets**"

    def keep_body(route):
        response = route.fetch()
        bodies.append(response.text())
        route.fulfill(response=response)

    admin.page.route(secrets, keep_body)
    admin.press("g", "k")
    admin.choose("New secret")
    fields = {"Name": "NOTES", "Value": values[0], "Hosts": "notes.test", "Budget in requests": "2"}
    admin.answer("Save", fields)
    expect(admin.row("NOTES")).to_contain_text("0 of 2")

    with product.sandbox(allow=["notes.test"], secrets=["NOTES"]) as box:

        def use():
            return fetch(box, "https://notes.test/", '-H "Authorization: Bearer $NOTES"')

        assert use() == "200"
        expect(admin.row("NOTES")).to_contain_text("1 of 2")
        admin.choose("Rotate NOTES")
        admin.answer("Rotate", {"Value": values[1]})
        assert [use(), use()] == ["200", "429"]
    expect(admin.row("NOTES").get_by_role("meter")).to_have_attribute("aria-valuenow", "100")
    assert [len(product.internet.ledger.marked(value)) for value in values] == [1, 1]

    admin.choose("Edit NOTES")
    expect(admin.page.get_by_label("Hosts")).to_have_value("notes.test")
    expect(admin.page.get_by_label("Value")).to_have_value("")
    admin.answer("Save", {"Value": values[1], "Budget in requests": "5"})
    expect(admin.row("NOTES")).to_contain_text("2 of 5")
    stored = admin.page.evaluate("JSON.stringify([sessionStorage, localStorage])")
    seen = "".join([*bodies, *admin.requests, admin.page.content(), stored])
    assert "notes.test" in "".join(bodies) and not any(value in seen for value in values)

    admin.choose("Delete NOTES")
    admin.answer("Delete")
    assert "NOTES" not in [secret.name for secret in product.client.secrets.list()]
    admin.page.unroute_all(behavior="wait")


def test_an_edit_keeps_what_the_form_does_not_show(product, admin):
    secrets, options = product.client.secrets, {"token_url": "https://a.test/", "client_id": "me"}
    hidden = {"kind": "oauth-client", "options": options, "in_query": ["key"]}
    before = secrets.set("MINTS", "first", hosts=["a.test"], allow_guest_credentials=True, **hidden)
    admin.press("g", "k")
    admin.choose("Edit MINTS")
    admin.answer("Save", {"Value": "second", "Budget in requests": "5"})
    expect(admin.row("MINTS")).to_contain_text("0 of 5")
    assert secrets.get("MINTS").binding == before.binding
    secrets.delete("MINTS")


def test_a_scopes_limit_shows_its_use(product, box, admin):
    product.client.scopes.set("/", budget=900)
    admin.press("g", "k")
    expect(admin.card("Limits on scopes")).to_contain_text("0 of 900")
    fetch(box, "https://api.test/", '-H "Authorization: Bearer $API_TOKEN"')
    expect(admin.card("Limits on scopes")).to_contain_text("1 of 900")


def test_a_secret_is_shared_and_an_edit_never_brings_a_revoked_one_back(product, admin):
    def stored():
        return [each.shared for each in product.client.secrets.list() if each.name == "BRIEF"]

    admin.press("g", "k")
    admin.choose("New secret")
    for label, text in {"Name": "my/key", "Value": "a-brief-value", "Hosts": "api.test"}.items():
        admin.fill(label, text)
    admin.page.get_by_label("Share it with").check()
    admin.choose("Save")
    expect(admin.dialog.get_by_role("alert")).to_contain_text("letters, digits and '_'")
    admin.answer("Save", {"Name": " BRIEF "})
    expect(admin.row("BRIEF")).to_contain_text("Shared below")
    assert stored() == [True]
    admin.choose("Stop sharing BRIEF")
    admin.answer("Stop sharing")
    expect(admin.button("Share BRIEF")).to_be_visible()
    assert stored() == [False]

    admin.choose("Edit BRIEF")
    admin.fill("Value", "another-value")
    product.client.secrets.delete("BRIEF")
    admin.press("Enter")
    expect(admin.dialog.get_by_role("alert")).to_contain_text("revoked")
    assert not stored()
