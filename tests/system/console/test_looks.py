"""Every page, in light and dark, wide and narrow. Screenshots are left in .cache/console."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.system.console.visitor import SCREENSHOTS

LEGIBILITY = Path(__file__).with_name("legibility.js").read_text()
OUT_OF_VIEW = """[...document.querySelectorAll("main button")]
    .filter((button) => button.getBoundingClientRect().right > innerWidth)
    .map((button) => `${button.ariaLabel}: out of view`)"""
LOOKS = {"light": ("light", 1280), "dark": ("dark", 1280), "narrow": ("light", 390)}


@pytest.fixture(scope="module")
def family(product, box):
    box.files.write("report.py", 'import csv\n\nprint(len(list(csv.reader(open("sales.csv")))))\n')
    box.run('curl -H "Authorization: Bearer $API_TOKEN" https://api.test/me; curl shop.test')
    box.snapshot("installed")
    box.snapshot("a_snapshot_with_a_long_name_" * 4)
    product.client.secrets.set("A_LONG_NAME_" * 10, "a-value", hosts=["api.test"], shared=True)
    with box.fork(1)[0] as fork:
        fork.pause()
        yield
    product.client.secrets.delete("A_LONG_NAME_" * 10)


def test_every_page_is_legible(product, box, family, stranger):
    def inspect(name, ready):
        expect(stranger.page.locator("body")).to_contain_text(ready)
        expect(stranger.page.locator(".loading")).to_have_count(0)
        for look, (scheme, width) in LOOKS.items():
            stranger.page.emulate_media(color_scheme=scheme)
            stranger.page.set_viewport_size({"width": width, "height": 800})
            stranger.page.screenshot(path=SCREENSHOTS / f"{name}-{look}.png", caret="initial")
            faults.extend((name, look, each) for each in stranger.page.evaluate(LEGIBILITY))
            faults.extend((name, look, each) for each in stranger.page.evaluate(OUT_OF_VIEW))

    faults, own = [], f"sandboxes/{box.id}"
    stranger.go("")
    inspect("sign-in", "API key")
    stranger.sign_in(product.installation.api_key)
    for name, place, ready in (
        ("overview", own, "History"),
        ("terminal", f"{own}/terminal", "End shell"),
        ("files", f"{own}/files", "report.py"),
        ("preview", f"{own}/files?path=report.py", "import csv"),
        ("policy", f"{own}/egress", "shop.test"),
        ("family", f"{own}/snapshots", "installed"),
        ("snapshots", "snapshots", "all that came from it"),
        ("egress", "egress", "shop.test"),
        ("templates", "templates", "Built in"),
        ("workers", "workers", "Last heartbeat"),
        ("sandboxes", "sandboxes", "job=shared"),
        ("secrets", "secrets", "API_TOKEN"),
    ):
        stranger.go(place)
        if name == "terminal":
            stranger.await_prompt()
        inspect(name, ready)
    for name, keys, ready in (
        ("new-secret", "n", "Path prefixes"),
        ("shortcuts", "?", "Keyboard shortcuts"),
    ):
        stranger.press(*keys)
        inspect(name, ready)
        stranger.press("Escape")
    stranger.press("g", "s")
    stranger.choose("New sandbox")
    inspect("new-sandbox", "Allowed hosts")
    stranger.press("Escape")
    stranger.choose(f"Delete {box.id}")
    inspect("delete", "Its snapshots stay")
    stranger.press("Escape")
    stranger.go(f"{own}/egress")
    stranger.choose("Add a rule")
    inspect("new-rule", "Path prefixes")
    assert not faults


def test_control_faint_text_is_found(admin):
    admin.page.get_by_role("heading").evaluate("heading => { heading.style.color = '#aaa' }")
    assert [each.partition(":")[0] for each in admin.page.evaluate(LEGIBILITY)] == ["Sandboxes"]


def test_the_theme_follows_the_system_until_one_is_chosen(product, stranger):
    stranger.sign_in(product.installation.api_key)
    body, light, dark = stranger.page.locator("body"), "rgb(244, 247, 248)", "rgb(14, 23, 29)"
    expect(body).to_have_css("background-color", light)
    stranger.page.emulate_media(color_scheme="dark")
    expect(body).to_have_css("background-color", dark)
    stranger.choose("Theme: system")
    stranger.page.reload()
    expect(stranger.button("Theme: light")).to_be_visible()
    expect(body).to_have_css("background-color", light)
