"""Who gets in, and what each key is shown."""

from playwright.sync_api import expect


def test_the_commands_link_signs_in_once(product, stranger, visit):
    link = product.cli("console", "--print").stdout.strip()
    stranger.page.goto(link)
    expect(stranger.page.get_by_role("heading", name="Sandboxes")).to_be_visible()
    assert "ticket" not in stranger.page.url
    key = product.installation.api_key
    assert not [url for url in [link, *stranger.requests] if key in url]
    assert key not in str(stranger.context.storage_state())

    late = visit()
    late.page.goto(link)
    expect(late.page.get_by_role("alert")).to_contain_text("has been used")


def test_tabs_sign_in_and_out_together(product, stranger):
    stranger.sign_in(product.installation.api_key)
    other = stranger.context.new_page()
    other.goto(stranger.url)
    expect(other.get_by_role("heading", name="Sandboxes")).to_be_visible()
    stranger.page.bring_to_front()
    stranger.choose("Sign out")
    expect(other.get_by_label("API key")).to_be_visible()
    stranger.page.reload()
    expect(stranger.page.get_by_label("API key")).to_be_visible()


def test_a_tab_that_signed_out_does_not_take_anothers_key(product, stranger):
    stranger.sign_in(product.client.keys.create(role="read").token)
    other = stranger.context.new_page()
    other.goto(product.cli("console", "--print").stdout.strip())
    expect(other.get_by_text("Role admin")).to_be_visible()
    stranger.page.bring_to_front()
    stranger.choose("Sign out")
    stranger.page.reload()
    expect(stranger.page.get_by_label("API key")).to_be_visible()
    expect(other.get_by_text("Role admin")).to_be_visible()


def test_a_wrong_key_and_a_revoked_one_are_turned_away(product, stranger):
    stranger.go("")
    stranger.fill("API key", "caisson_" + "0" * 40)
    stranger.press("Enter")
    expect(stranger.page.get_by_role("alert")).to_contain_text("Check that all of it was pasted")

    issued = product.client.keys.create()
    stranger.sign_in(issued.token)
    product.client.keys.revoke(issued.key)
    expect(stranger.page.get_by_label("API key")).to_be_visible()


def test_a_reader_is_offered_no_change(product, box, stranger):
    stranger.sign_in(product.client.keys.create(role="read").token)
    expect(stranger.row(box.id)).to_be_visible()
    expect(stranger.row(box.id).get_by_role("button")).to_have_count(0)
    stranger.go(f"sandboxes/{box.id}/terminal")
    expect(stranger.main).to_contain_text("This key can only read")
    expect(stranger.main.get_by_role("button")).to_have_count(0)


def test_a_tenant_sees_its_quota_and_nothing_of_others(product, box, stranger):
    product.client.scopes.create("acme")
    product.client.quotas.set("acme", sandboxes=7)
    stranger.sign_in(product.client.keys.create(role="admin", scope="acme").token)
    expect(stranger.main).to_contain_text("No sandboxes yet")
    stranger.press("g", "w")
    expect(stranger.row("acme")).to_contain_text("0 of 7")
    expect(stranger.main).to_contain_text("Only keys of the root scope see workers")
    expect(stranger.page.get_by_role("alert")).to_have_count(0)
    stranger.go(f"sandboxes/{box.id}")
    expect(stranger.page.get_by_role("alert")).to_be_visible()
    expect(stranger.main).not_to_contain_text("job=shared")


def test_a_scope_sees_the_quota_and_the_secrets_that_reach_it_from_above(product, stranger):
    for path in ("firm", "firm/ci"):
        product.client.scopes.create(path)
    product.client.quotas.set("firm", memory="10.5G")
    for name, shared in (("FOR_ALL", True), ("OWN", False)):
        product.client.secrets.set(name, "a-value", hosts=["api.test"], scope="firm", shared=shared)
    stranger.sign_in(product.client.keys.create(role="admin", scope="firm/ci").token, "workers")
    expect(stranger.row("firm/ci")).to_contain_text("0 B of 10.5 GiBSet above")
    stranger.press("g", "k")
    expect(stranger.row("FOR_ALL")).to_contain_text("Shared from above")
    expect(stranger.row("FOR_ALL").get_by_role("button")).to_have_count(0)
    expect(stranger.row("OWN")).to_have_count(0)


def test_it_carries_on_after_an_outage(product, box, admin):
    expect(admin.row(box.id)).to_be_visible()
    with product.without("api"):
        expect(admin.page.get_by_role("alert")).to_contain_text("Cannot reach Caisson")
        expect(admin.row(box.id)).to_be_visible()
    expect(admin.page.get_by_role("alert")).to_have_count(0)
