"""It does what was asked, once, and to the row that was meant."""

import pytest
from playwright.sync_api import expect

from caisson import Rule, Sandbox


def labelled(product, job):
    return Sandbox.list(labels={"job": job}, client=product.client)


def test_a_closed_dialog_leaves_a_link_and_the_keyboard_where_it_is(product, box, admin):
    held = []
    admin.choose("New sandbox")
    admin.fill("Labels", "job=late")
    with admin.intercepting("**/v1/sandboxes", lambda route: held.append(route)):
        admin.press("Enter")
        admin.choose("Close")
        admin.go(f"sandboxes/{box.id}/terminal")
        admin.await_prompt()
        held[0].continue_()
    expect(admin.notice("Created")).to_be_visible()
    admin.enter("echo at-$(hostname)")
    expect(admin.screen).to_contain_text(f"at-{box.id}")
    (late,) = labelled(product, "late")
    admin.choose(admin.link("Open its terminal"))
    expect(admin.page.get_by_role("heading", level=1)).to_have_text(late.id)
    late.delete()


@pytest.mark.parametrize("verb", ["Create", "Fork"])
def test_pressing_again_after_a_lost_reply_makes_one(product, box, admin, verb):
    def lose_the_reply(route):
        assert route.fetch().ok
        route.abort()

    before = {each.id for each in Sandbox.list(client=product.client)}
    admin.choose("New sandbox" if verb == "Create" else f"Fork {box.id}")
    with admin.intercepting("**/v1/sandboxes" if verb == "Create" else "**/fork", lose_the_reply):
        admin.choose(admin.dialog.get_by_role("button", name=verb))
        expect(admin.dialog.get_by_role("alert")).to_contain_text("Cannot reach")
    admin.answer(verb)
    (made,) = (each for each in Sandbox.list(client=product.client) if each.id not in before)
    made.delete()


def test_a_double_click_counts_once(box, admin):
    box.set_policy(allow=["api.test"], deny=[Rule(host="one.test"), Rule(host="two.test")])
    box.run("curl https://twice.wild.test/")
    admin.go(f"sandboxes/{box.id}/egress")
    admin.button("Remove deny rule one.test").click()
    expect(admin.row("one.test")).to_have_attribute("data-gone", "true")
    admin.click_again()
    # Nor does a slow second click find another rule there.
    admin.page.mouse.down()
    admin.page.mouse.up()
    for name, successor in (("Allow twice.wild.test", "Undo twice.wild.test"), ("Pause", "Resume")):
        admin.button(name).click()
        expect(admin.button(successor)).to_have_attribute("aria-busy", "false")
        admin.point_at(admin.button(successor))
        admin.click_again()
    admin.await_poll(f"/sandboxes/{box.id}$")
    info = box.refresh()
    box.resume()
    box.set_policy(allow=["api.test"])
    assert [rule.host for rule in info.policy.deny] == ["two.test"]
    assert [rule.host for rule in info.policy.allow] == ["api.test", "twice.wild.test"]
    assert info.state == "paused"


def test_rows_stay_under_the_pointer_and_delete_says_which_it_means(product, box, admin):
    place = admin.point_at(admin.button(f"Delete {box.id}"))
    with product.sandbox() as newer:
        admin.await_poll(r"/sandboxes\?")
        admin.page.mouse.click(*place)
        for text in (f"Delete {box.id}?", "job=shared", "base"):
            expect(admin.dialog).to_contain_text(text)
        admin.press("Escape")
        expect(admin.row(newer.id)).to_be_visible()


def test_a_filter_matches_labels_whole_shows_them_and_outlasts_back(product, box, admin):
    with product.sandbox(labels=dict.fromkeys("abcde", "x") | {"run": "10"}) as other:
        admin.press("/", *"run=1")
        expect(admin.main).to_contain_text("No sandbox matches")
        admin.press("0")
        expect(admin.row(other.id)).to_contain_text("run=10")
        admin.choose("Running")
        admin.choose(admin.link(other.id))
        expect(admin.card("History")).to_be_visible()
        admin.page.go_back()
        expect(admin.page.get_by_role("searchbox")).to_have_value("run=10")
        expect(admin.button("Running")).to_have_attribute("aria-pressed", "true")
        expect(admin.main.locator("tbody a")).to_have_text([other.id])
