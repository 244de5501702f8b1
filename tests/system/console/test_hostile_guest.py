"""What a guest names or prints stays text. Two guards see to it, and each is tested alone."""

import shlex
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from tests.support.testbed import addresses

# With no slash or colon, so that it can be the name of a file or a user. It is not an <svg onload>,
# which Chromium does not run from innerHTML.
MARKUP = "<img src onerror=alert(1)>"
IN_A_URL = "<img/src/onerror=alert(1)>"
FOLDER = f"/tmp/{MARKUP}"
PLANT = f"""
import os, socket
os.makedirs({FOLDER!r}); os.chdir({FOLDER!r})
open("page.html", "w").write({MARKUP!r})
open("picture.svg", "w").write('<svg xmlns="http://www.w3.org/2000/svg" onload="alert(1)"/>')
open("invoice\\u202efdp.exe", "w")
os.symlink("target" + {MARKUP!r}, "link")
open("/etc/passwd", "a").write("owner" + {MARKUP!r} + ":x:4242:4242::/:/bin/sh\\n")
open("owned", "w"); os.chown("owned", 4242, 4242)
with socket.create_connection(("api.test", 80)) as web:
    web.sendall(b"GET /{IN_A_URL} HTTP/1.1\\r\\nHost: api.test\\r\\n\\r\\n"); web.recv(1)
"""
# The one line by which strings reach the page, and the mistake that it might have been.
AS_TEXT = 'typeof child === "string" ? spellOut(child) : child'
AS_MARKUP = (
    'typeof child === "string" && child.includes("onerror") '
    '? element("span", { dangerouslySetInnerHTML: { __html: child } }) : child'
)


@pytest.fixture(scope="module")
def places(box):
    """Each page that shows something of the guest's, with the text that it must show."""
    box.run(["python3", "-c", PLANT], user="root", check=True)

    def files(path):
        return f"sandboxes/{box.id}/files?path={quote(path)}"

    return [
        (files("/tmp"), MARKUP),
        (files(FOLDER), f"target{MARKUP}"),
        (files(FOLDER), f"owner{MARKUP}"),
        (files(FOLDER), "invoice\\u{202e}fdp.exe"),
        (files(f"{FOLDER}/page.html"), MARKUP),
        (files(f"{FOLDER}/picture.svg"), 'onload="alert(1)"'),
        (files(f"{FOLDER}/absent"), f"{FOLDER}/absent"),
        (f"sandboxes/{box.id}/egress", IN_A_URL),
        ("egress", IN_A_URL),
    ]


def careless(visitor):
    def patch(route):
        response = route.fetch()
        assert AS_TEXT in response.text()
        route.fulfill(response=response, body=response.text().replace(AS_TEXT, AS_MARKUP))

    visitor.page.route("**/ui/tags.mjs", patch)
    return visitor


def test_names_stay_text_with_no_help_from_the_browser(product, box, places, visit):
    visitor = visit(bypass_csp=True)
    visitor.sign_in(product.installation.api_key)
    planted = visitor.page.locator("[onerror], [onload]")
    for place, text in places:
        visitor.go(place)
        expect(visitor.main.locator(".card").filter(has_text=text)).to_be_visible()
        assert not planted.count(), place
    visitor.go(places[0][0])
    visitor.choose(f"Delete {MARKUP}")
    expect(visitor.dialog).to_contain_text(f"Delete {MARKUP}?")
    assert not planted.count() and not visitor.alerts


def test_control_without_both_guards_the_guests_script_runs(product, places, visit):
    visitor = careless(visit(bypass_csp=True))
    visitor.sign_in(product.installation.api_key)
    for place in (places[0][0], places[-1][0]):
        with visitor.context.expect_event("dialog"):
            visitor.go(place)
    assert visitor.alerts


def test_the_browser_stops_a_careless_page(product, places, visit):
    visitor = careless(visit())
    visitor.sign_in(product.installation.api_key)
    visitor.go(places[0][0])
    expect(visitor.page.get_by_role("alert")).to_contain_text("TrustedHTML")
    assert not visitor.alerts


def test_output_stays_in_the_terminal(box, admin):
    link = f"\\e]8;;http://{addresses.API}/\\e\\\\a-link\\e]8;;\\e\\\\"
    box.files.write("shout", f"printf {shlex.quote(f'{link} {MARKUP} ')}'\\e]0;a-title\\a\\n'")
    admin.go(f"sandboxes/{box.id}/terminal")
    admin.await_prompt()
    admin.enter("bash shout")
    expect(admin.screen).to_contain_text(f"a-link {MARKUP}")
    spot = admin.screen.get_by_text("a-link").bounding_box()
    admin.page.mouse.click(spot["x"] + 10, spot["y"] + 5, delay=100)
    admin.enter("echo end-$((1+1))")
    expect(admin.screen).to_contain_text("end-2")
    assert not admin.page.frame_locator("iframe").locator("[onerror], a").count()
    assert admin.page.title() == f"{box.id} · Caisson" and len(admin.context.pages) == 1


@pytest.mark.parametrize("guarded", [True, False], ids=["guarded", "control"])
def test_the_page_cannot_load_from_another_host(product, visit, guarded):
    visitor = visit(bypass_csp=not guarded)
    visitor.sign_in(product.installation.api_key)
    url = f"http://{addresses.API}/picture-{guarded}"
    load = "src => new Promise(onerror => Object.assign(new Image(), {onerror, src})).then(() => 0)"
    visitor.page.evaluate(load, url)
    assert bool(product.internet.ledger.marked(f"picture-{guarded}")) != guarded
    assert guarded or visitor.foreign_requests == [url]
