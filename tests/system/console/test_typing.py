"""Keys reach the shell in order and once, or input stops. The guest's files are the judge."""

from itertools import count

from playwright.sync_api import expect

from tests.system.console.visitor import SCREENSHOTS

INPUT = "**/input"
TEXT = "rm -rf ./build"


def type_slowly(visitor, name):
    visitor.page.keyboard.type(f"echo {TEXT} > {name}; echo end-$((1+1))\n", delay=15)


def test_lost_calls_and_lost_replies_change_nothing(box, shell):
    calls = count()

    def unreliable(route):
        fate = next(calls) % 3
        if fate == 0:
            return route.abort()
        response = route.fetch()
        return route.abort() if fate == 1 else route.fulfill(response=response)

    with shell.intercepting(INPUT, unreliable):
        type_slowly(shell, "unreliable")
        expect(shell.screen).to_contain_text("end-2")
    assert box.files.read_text("unreliable") == f"{TEXT}\n" and next(calls) >= 6


def test_an_api_rate_only_delays_keys(product, tenants_box, stranger):
    statuses = []
    stranger.sign_in(
        product.client.keys.create(scope="lab").token, f"sandboxes/{tenants_box.id}/terminal"
    )
    stranger.await_prompt()
    stranger.page.on("response", lambda reply: statuses.append((reply.url[-6:], reply.status)))
    product.client.scopes.set("lab", api_rate="5/s")
    try:
        with stranger.page.expect_response(lambda reply: reply.status == 429):
            pass
        type_slowly(stranger, "limited")
        expect(stranger.screen).to_contain_text("end-2")
    finally:
        product.client.scopes.set("lab", api_rate="")
    assert tenants_box.files.read_text("limited") == f"{TEXT}\n" and ("/input", 429) in statuses


def test_after_a_long_outage_input_stops_until_it_is_asked_for(box, shell):
    shell.page.keyboard.type("touch stopped-")
    expect(shell.screen).to_contain_text("touch stopped-")
    with shell.intercepting(INPUT, lambda route: route.abort()):
        shell.page.keyboard.type("lost")
        expect(shell.card("Terminal")).to_contain_text("Keys are waiting")
        shell.page.evaluate("() => { const now = Date.now; Date.now = () => now() + 21_000 }")
        expect(shell.card("Terminal")).to_contain_text("Input has stopped")
    shell.enter("later")
    shell.page.screenshot(path=SCREENSHOTS / "input-stopped.png")
    shell.choose("Type again")
    shell.await_prompt()
    shell.enter("checked; echo end-$((1+1))")
    expect(shell.screen).to_contain_text("end-2")
    assert box.run("ls stopped-*").stdout == "stopped-checked\n"
    shell.page.reload()


def test_keys_typed_at_a_paused_sandbox_stop_the_later_ones(box, shell):
    box.pause()
    expect(shell.card("Terminal")).to_contain_text("The sandbox is paused.")
    shell.page.keyboard.type("# ")
    box.resume()
    expect(shell.card("Terminal")).to_contain_text("Input has stopped")
    shell.leave_terminal()
    shell.press("g", "s")
    shell.choose(shell.link(box.id))
    expect(shell.card("History")).to_be_visible()
    shell.press("2")
    shell.choose("Type again")


def test_an_agent_that_keeps_no_count_is_never_sent_a_key_twice(box, shell):
    sent = []

    def old_agent(route):
        route.fetch()
        if "data" not in route.request.post_data_json:
            return route.fulfill(json={})
        sent.append(route.request.post_data_json)
        return route.abort()

    with shell.intercepting(INPUT, old_agent):
        shell.page.keyboard.type("x")
        expect(shell.card("Terminal")).to_contain_text("Input has stopped")
    assert sent == [{"data": "eA=="}]
    shell.choose("Type again")
