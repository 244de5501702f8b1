"""The list, the lifecycle, the tree and the plots."""

import re

from playwright.sync_api import expect

from caisson import Sandbox


def test_the_list_follows_changes_and_makes_them(product, box, admin):
    row = admin.row(box.id)
    expect(row).to_contain_text("running")
    box.pause()
    expect(row).to_contain_text("paused")
    for verb, state in (("Resume", "running"), ("Suspend", "suspended"), ("Resume", "running")):
        admin.choose(f"{verb} {box.id}")
        expect(row).to_contain_text(state)
        assert box.refresh().state == state

    admin.press("/", *"job=other")
    expect(admin.main).to_contain_text("No sandbox matches")
    admin.press("Control+a", *"job=shared", "Enter")
    expect(admin.link(box.id)).to_be_focused()
    admin.press("Enter")
    expect(admin.card("History")).to_contain_text("suspended")
    expect(admin.card("Details")).to_contain_text("API_TOKEN")


def test_looking_at_a_paused_sandbox_does_not_wake_it(box, admin):
    box.pause()
    admin.go(f"sandboxes/{box.id}")
    expect(admin.card("History")).to_contain_text("paused")
    for key, text in (
        ("3", "only while it runs"),
        ("4", "Refused hosts"),
        ("2", "The sandbox is paused."),
    ):
        admin.press(key)
        expect(admin.main).to_contain_text(text)
    with admin.page.expect_response(re.compile("/metrics")):
        pass
    assert box.refresh().state == "paused"
    admin.choose(admin.card("Terminal").get_by_role("button", name="Resume"))
    admin.await_prompt()


def test_create_snapshot_fork_roll_back_and_delete(product, admin):
    expect(admin.button("New sandbox")).to_be_visible()
    admin.press("n")
    admin.answer("Create", {"Allowed hosts": "docs.test", "Labels": "job=tree"})
    admin.await_prompt()
    (parent,) = Sandbox.list(labels={"job": "tree"}, client=product.client)
    assert [rule.host for rule in parent.info.policy.allow] == ["docs.test"]

    parent.files.write("note", "before")
    admin.choose("Snapshot")
    admin.fill("Name", "not clean")
    admin.press("Enter")
    expect(admin.dialog.get_by_role("alert")).to_contain_text("letters, digits")
    admin.answer("Take snapshot", {"Name": "clean"})
    parent.files.write("note", "after")
    admin.choose("Fork")
    admin.answer("Fork")
    (fork,) = (each for each in Sandbox.list(client=product.client) if each.info.parent_id)
    for text, level in ((parent.id, "1"), ("clean", "2"), (fork.id, "2")):
        expect(admin.row(text)).to_have_attribute("aria-level", level)
    assert fork.files.read_text("note") == "after"
    fork.files.write("note", "the fork's")
    admin.choose(f"Roll back to the start of {fork.id}")
    admin.answer("Roll back")
    assert fork.files.read_text("note") == "after"
    admin.choose(f"Delete {fork.id}")
    admin.answer("Delete")
    expect(admin.row(fork.id)).to_have_count(0)

    admin.choose("Roll back to clean")
    admin.answer("Roll back")
    assert parent.files.read_text("note") == "before"
    admin.press("2")
    admin.await_prompt()
    admin.enter("echo $(cat note)-again")
    expect(admin.screen).to_contain_text("before-again")

    admin.leave_terminal()
    admin.press("g", "n")
    admin.choose("New sandbox from clean")
    admin.answer("Create", {"Labels": "job=sprout"})
    (sprout,) = Sandbox.list(labels={"job": "sprout"}, client=product.client)
    admin.go("snapshots")
    expect(admin.row(sprout.id)).to_have_attribute("aria-level", "3")
    expect(admin.row(sprout.id)).to_contain_text("from clean")
    admin.choose(f"Delete {parent.id}")
    expect(admin.dialog).to_contain_text(re.compile("Its snapshots stay.*: clean"))
    admin.press("Escape")
    admin.choose("Delete clean")
    admin.answer("Delete")
    assert not product.client.snapshots.list(parent.id)
    for each in (sprout, parent):
        each.delete()


def test_a_refused_form_says_why_and_keeps_its_values(admin):
    admin.choose("New sandbox")
    admin.fill("Secrets", "NO_SUCH_SECRET")
    admin.press("Enter")
    expect(admin.dialog.get_by_role("alert")).to_contain_text("NO_SUCH_SECRET")
    expect(admin.page.get_by_label("Secrets", exact=True)).to_have_value("NO_SUCH_SECRET")
    admin.press("Escape")
    expect(admin.button("New sandbox")).to_be_focused()


def test_the_plots_follow_the_guests_load(box, admin):
    admin.go(f"sandboxes/{box.id}")
    cpu, memory = (admin.card(name).locator("strong") for name in ("CPU", "Memory"))
    expect(cpu).to_have_text(re.compile(r"^[1-3]?\d%$"))
    expect(memory).to_have_text(re.compile(r"^1?\d\d MiB$"))
    hog = box.processes.start(["python3", "-c", "held = b'x' * (200 << 20)\nwhile True: pass"])
    try:
        expect(cpu).to_have_text(re.compile(r"^([6-9]\d|100)%$"))
        expect(memory).to_have_text(re.compile(r"^[2-4]\d\d MiB$"))
    finally:
        hog.kill()
    admin.reach(admin.card("Memory").get_by_role("img"))
    admin.press("ArrowLeft")
    expect(admin.card("Memory").locator("header")).to_contain_text(" at ")


def test_a_port_opens_on_another_origin(box, admin):
    box.files.write("site/index.html", "<title>guest</title>served by the guest")
    server = box.processes.start("python3 -m http.server -d site")
    box.run("until curl -s localhost:8000; do sleep 1; done", timeout=120, check=True)
    admin.go(f"sandboxes/{box.id}")
    admin.choose("Open port")
    with admin.context.expect_page() as opened:
        admin.answer("Open")
    expect(opened.value.locator("body")).to_have_text("served by the guest")
    origin, *reach = opened.value.evaluate("[origin, opener, sessionStorage.length]")
    assert origin != admin.url and reach == [None, 0]
    opened.value.close()
    server.kill()
    admin.requests[:] = [url for url in admin.requests if not url.startswith(origin)]
