import re

from playwright.sync_api import expect


def test_it_types_interrupts_and_resizes(shell):
    # The job itself prints, since bash loses a Ctrl-C that comes while it is starting one.
    shell.page.keyboard.type("sh -c 'echo $((6*7)); echo žluť-$((1+1)); exec sleep 900'\n")
    expect(shell.screen).to_contain_text(re.compile("42.*žluť-2"))
    shell.press("Control+c")
    expect(shell.screen).to_contain_text(re.compile(r"\^C.*\$"))

    shell.page.set_viewport_size({"width": 1000, "height": 640})
    shell.enter("clear; while sleep 0.5; do echo rows=$(stty size); done")
    expect(shell.screen).to_contain_text(re.compile(r"rows=\d"))
    shell.page.set_viewport_size({"width": 1000, "height": 1000})
    lines = shell.screen.locator("> div")
    expect(lines.nth(35)).to_be_attached()
    expect(shell.screen).to_contain_text(f"rows={lines.count()} ")
    shell.press("Control+c")


def test_the_shell_outlasts_a_reload_and_a_suspend(box, shell):
    shell.enter("kept=$((40+2)); echo set-$kept")
    expect(shell.screen).to_contain_text("set-42")
    shell.page.reload()
    shell.await_prompt()
    expect(shell.screen).to_contain_text("set-42")

    box.suspend()
    expect(shell.card("Terminal")).to_contain_text("The sandbox is suspended.")
    assert box.refresh().state == "suspended"
    box.resume()
    shell.await_prompt()
    shell.enter("echo still-$kept")
    expect(shell.screen).to_contain_text("still-42")

    shell.enter("exit 3")
    expect(shell.card("Terminal")).to_contain_text("The shell exited with 3.")
    shell.choose("New shell")
    shell.await_prompt()
    shell.enter("echo fresh-${kept:-none}")
    expect(shell.screen).to_contain_text("fresh-none")


def test_a_flood_is_drawn_to_its_end(shell):
    shell.enter("seq 100000; echo done-$((1+1))")
    expect(shell.screen).to_contain_text(re.compile(r"99999\s*100000\s*done-2"))


def test_the_frame_cannot_reach_the_key(box, admin):
    admin.go(f"sandboxes/{box.id}/terminal")
    read = "() => { try { return parent.sessionStorage.length > 0 } catch (e) { return e.name } }"
    assert admin.screen.evaluate(read) == "SecurityError"
    assert admin.page.evaluate(read) is True


def test_after_a_rollback_it_shows_only_that_history_and_its_files(product, box, shell):
    def work(word):
        shell.enter(f"echo {word}-$((1+1)) | tee history")
        expect(shell.screen).to_contain_text(f"{word}-2")

    start = box.snapshot()
    work("the-first-and-longer-history")
    first = box.snapshot()
    box.rollback(start.id)
    expect(shell.screen).not_to_contain_text("the-first")
    shell.await_prompt()
    work("other")
    shell.leave_terminal()
    shell.go(f"sandboxes/{box.id}/files?path=history")
    expect(shell.main.locator("pre")).to_have_text("other-2")

    box.rollback(first.id)
    expect(shell.main.locator("pre")).to_have_text("the-first-and-longer-history-2")
    shell.press("2")
    expect(shell.screen).to_contain_text("the-first-and-longer-history-2")
    expect(shell.screen).not_to_contain_text("other")
    shell.await_prompt()
    work("onward")
    for each in (start, first):
        product.client.snapshots.delete(each.id)


def test_a_forks_prompt_has_its_own_name(box, shell):
    expect(shell.screen).to_contain_text(f"@{box.id}")
    with box.fork(1)[0] as fork:
        shell.go(f"sandboxes/{fork.id}/terminal")
        expect(shell.screen).to_contain_text(f"@{fork.id}")
        expect(shell.screen).not_to_contain_text(box.id)
