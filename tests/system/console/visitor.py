"""Someone at a browser who mostly uses the keyboard, and a record of all that the page does."""

import re
import shutil
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from tests.support.needs import uses

PATIENCE_MS = 30_000
WINDOW = {"width": 1280, "height": 800}
SCREENSHOTS = Path(__file__).parents[3] / ".cache/console"
_MOST_MOVES = 100
_TABS_TO = Path(__file__).with_name("tabs_to.js").read_text()
# The pages poll every few seconds, and never within 300 ms. Here both waits are far shorter.
_HURRY = """{
    const later = setTimeout;
    const shortened = (wait) => wait === 300 ? 30 : wait >= 500 && wait <= 3000 ? 200 : wait;
    setTimeout = (run, wait, ...rest) => later(run, shortened(wait), ...rest);
}"""


@contextmanager
def chromium():
    """Debian's build, in the network namespace that this thread is in."""
    uses("browser")
    # The shell is the same engine without the windows, which are slow to open.
    program = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    assert program, "Install Chromium."
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])
        yield browser
        browser.close()


class Visitor:
    def __init__(self, browser, url, **options):
        self.url = url
        self.requests, self.complaints, self.alerts = [], [], []
        options.setdefault("viewport", WINDOW)
        self.context = browser.new_context(reduced_motion="reduce", **options)
        self.context.set_default_timeout(PATIENCE_MS)
        self.context.add_init_script(_HURRY)
        # A page's first route takes effect a moment after the call returns, and a request in
        # that moment gets past it. This one matches nothing, and keeps interception on.
        self.context.route("**/never-requested", lambda route: route.abort())
        self.context.on("request", lambda request: self.requests.append(request.url))
        self.context.on("weberror", lambda failure: self.complaints.append(str(failure.error)))
        self.context.on("console", self._on_message)
        self.context.on("dialog", self._on_alert)
        self.page = self.context.new_page()
        # Playwright starts to catch choosers a moment after it first gets a listener.
        self.page.on("filechooser", lambda _: None)
        self.main = self.page.get_by_role("main")
        self.dialog = self.page.get_by_role("dialog")
        self.screen = self.page.frame_locator("iframe").locator(".xterm-rows")

    def _on_message(self, message):
        # Chromium logs each refusal by the api, which is no fault of the page's.
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            self.complaints.append(message.text)

    def _on_alert(self, alert):
        self.alerts.append(alert.message)
        alert.dismiss()

    @property
    def foreign_requests(self):
        return [
            url for url in self.requests if not url.removeprefix("blob:").startswith(f"{self.url}/")
        ]

    def check_conduct(self):
        """Its pages must have raised no error, and asked no other host for anything."""
        found = ([*self.complaints], [*self.alerts], self.foreign_requests)
        for record in (self.requests, self.complaints, self.alerts):
            record.clear()
        assert found == ([], [], [])

    def step_away(self):
        """Leaves no dialog, notice or shell for the next test, and no page that polls."""
        self.go("nowhere")
        expect(self.main).to_contain_text("There is no such page")
        self.press("Escape", "Escape")
        self.page.mouse.move(0, 0)
        self.page.evaluate("sessionStorage.removeItem('caisson.v1.shell')")
        self.page.set_viewport_size(WINDOW)

    @contextmanager
    def intercepting(self, pattern, handler):
        self.page.route(pattern, handler)
        try:
            yield
        finally:
            self.page.unroute_all(behavior="wait")

    def point_at(self, control):
        """Rests the mouse on a control, and gives the place."""
        control.hover()
        box = control.bounding_box()
        return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

    def click_again(self):
        """The second click of a double click, on whatever is under the mouse by now."""
        self.page.mouse.down(click_count=2)
        self.page.mouse.up(click_count=2)

    def await_poll(self, pattern):
        """Returns once the page has drawn the answer to a call that it made after now."""
        for _ in range(2):
            with self.page.expect_request(re.compile(pattern)) as sent:
                pass
            sent.value.response()

    def sign_in(self, key, place=""):
        self.page.goto(f"{self.url}/console/#/{place}")
        self.fill("API key", key)
        self.press("Enter")
        expect(self.button("Sign out")).to_be_visible()

    def go(self, place):
        self.page.goto(f"{self.url}/console/#/{place}")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def link(self, name):
        return self.page.get_by_role("link", name=name, exact=True)

    def card(self, name):
        return self.page.get_by_role("region", name=name, exact=True)

    def row(self, text):
        return self.main.locator("tbody tr, [data-row]").filter(has_text=text)

    def notice(self, text):
        return self.page.locator(".notice").filter(has_text=text)

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def reach(self, control):
        """Presses Tab until the control has the focus, and checks that this can be seen."""
        expect(control).to_be_visible()
        for _ in range(_MOST_MOVES):
            tabs = control.evaluate(_TABS_TO)
            if tabs == 0:
                # Tab past the page's end goes to the browser's toolbar. Playwright's keys still
                # reach the page then, but a terminal's frame could not take the focus.
                self.page.bring_to_front()
                return expect(control).to_have_css("outline-style", "solid")
            if tabs == "in the terminal":
                self.leave_terminal()
            else:
                # As a key that is held down, which takes one call.
                self.press("+".join(["Shift"] * (tabs < 0) + ["Tab"] * abs(tabs)))
        raise AssertionError(f"Tab never reaches {control}")

    def choose(self, control):
        self.reach(self.button(control) if isinstance(control, str) else control)
        self.press("Enter")

    def fill(self, label, text):
        self.reach(self.page.get_by_label(label, exact=True))
        self.press("Control+a")
        self.page.keyboard.insert_text(text)

    def answer(self, verb, fields=None):
        """Fills in the open dialog, and waits until it is accepted."""
        expect(self.dialog).to_be_visible()
        for label, text in (fields or {}).items():
            self.fill(label, text)
        self.choose(self.dialog.get_by_role("button", name=verb, exact=True))
        expect(self.page.locator("dialog:not(:has([role=alert]))")).to_have_count(0)
        assert not self.dialog.all_inner_texts()

    def await_prompt(self):
        expect(self.button("End shell")).to_be_visible()
        expect(self.screen).to_contain_text("$")
        expect(self.page.frame_locator("iframe").locator("textarea")).to_be_focused()

    def enter(self, command):
        self.page.keyboard.insert_text(command)
        self.press("Enter")

    def leave_terminal(self):
        expect(self.page.frame_locator("iframe").locator("textarea")).to_be_focused()
        self.press("Control+m")
        expect(self.card("Terminal").locator("footer")).to_be_focused()
