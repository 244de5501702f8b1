import io
import tarfile

from playwright.sync_api import expect

from caisson_scheduler.model.drift import WAITS_FOR_DISK
from tests.system.console.visitor import SCREENSHOTS


def upload(visitor, name, content):
    visitor.reach(visitor.button("Upload"))
    with visitor.page.expect_file_chooser() as chooser:
        visitor.press("Enter")
    chooser.value.set_files({"name": name, "mimeType": "text/plain", "buffer": content})


def download(visitor, button):
    with visitor.page.expect_download() as started:
        visitor.choose(button)
    return started.value.suggested_filename, started.value.path().read_bytes()


def test_files_are_made_moved_fetched_and_deleted(box, admin):
    admin.go(f"sandboxes/{box.id}/files")
    admin.choose("New folder")
    admin.answer("Create", {"Name": "a b#?%"})
    admin.choose(admin.link("a b#?%"))
    expect(admin.main).to_contain_text("This folder is empty")

    upload(admin, "data.bin", b"old")
    expect(admin.row("data.bin")).to_contain_text("3 B")
    content = bytes(range(256)) * 1024
    upload(admin, "data.bin", content)
    expect(admin.dialog).to_contain_text("already has data.bin")
    assert box.files.read("a b#?%/data.bin") == b"old"
    admin.answer("Replace")
    expect(admin.row("data.bin")).to_contain_text("256 KiB")
    admin.choose("Rename data.bin")
    admin.answer("Rename", {"New name": "kept.bin"})
    assert box.files.read("a b#?%/kept.bin") == content
    assert download(admin, "Download kept.bin") == ("kept.bin", content)

    admin.choose(admin.link("user"))
    _, archive = download(admin, "Download a b#?%")
    with tarfile.open(fileobj=io.BytesIO(archive)) as folder:
        assert [folder.extractfile(each).read() for each in folder if each.isfile()] == [content]
    admin.choose("Delete a b#?%")
    admin.answer("Delete")
    assert not box.files.exists("a b#?%")


def test_previews(box, admin):
    box.files.write("shown/chart.png", admin.page.screenshot())
    box.run("cd shown; seq 100000 > long; printf 'a\\0b' > binary; mkfifo pipe", check=True)
    for name, text in (
        ("long", "The first 256 KiB are shown."),
        ("binary", "3 B of binary data."),
        ("pipe", "a pipe"),
        ("absent", "/home/user/shown/absent"),
    ):
        admin.go(f"sandboxes/{box.id}/files?path=shown/{name}")
        expect(admin.main).to_contain_text(text)
    admin.go(f"sandboxes/{box.id}/files?path=shown/chart.png")
    expect(admin.page.get_by_alt_text("chart.png")).to_have_js_property("naturalWidth", 1280)


def test_a_name_keeps_its_unseen_characters(box, admin):
    name = "mi\u200cravam.txt"
    box.files.write(f"joined/{name}", "text")
    admin.go(f"sandboxes/{box.id}/files?path=joined")
    assert "\\" not in (saved := download(admin, "Download mi\\u{200c}ravam.txt")[0])
    assert "200c" not in saved
    for typed in ("", ".old"):
        admin.choose("Rename mi\\u{200c}ravam.txt")
        admin.press("End", *typed, "Enter")
        expect(admin.dialog).to_have_count(0)
        assert box.run("ls --literal joined").stdout == f"{name}{typed}\n"


def test_a_slow_upload_shows_progress_and_holds_the_page(box, admin):
    def throttle(rate):
        limits = {"offline": False, "latency": 0, "downloadThroughput": -1}
        tools.send("Network.emulateNetworkConditions", limits | {"uploadThroughput": rate})

    admin.go(f"sandboxes/{box.id}/files")
    tools = admin.context.new_cdp_session(admin.page)
    tools.send("Network.enable")
    throttle(100_000)
    try:
        upload(admin, "slow.bin", bytes(3 << 20))
        admin.press("Escape")
        expect(admin.notice("slow.bin")).to_contain_text("KiB of 3 MiB")
        admin.page.screenshot(path=SCREENSHOTS / "uploading.png")
        with admin.context.expect_event("dialog") as warning:
            admin.page.evaluate("setTimeout(() => location.reload())")
        assert warning.value.type == "beforeunload"
        admin.alerts.clear()
    finally:
        throttle(-1)
    expect(admin.notice("Uploaded 1 file.")).to_be_visible()
    assert box.files.stat("slow.bin").size == 3 << 20


def test_a_drop_brings_folders_and_goes_on_past_a_failure(box, admin, tmp_path):
    (tmp_path / "app/empty").mkdir(parents=True)
    (tmp_path / "locked").mkdir()
    for name in ("locked/refused", "app/main.py", "notes"):
        (tmp_path / name).write_text(name)
    box.run("mkdir -p drop/locked && chmod 555 drop/locked", check=True)
    admin.go(f"sandboxes/{box.id}/files?path=drop")
    x, y = admin.point_at(admin.row("locked"))
    files = [str(tmp_path / name) for name in ("locked", "app", "notes")]
    drag = {"x": x, "y": y, "data": {"items": [], "files": files, "dragOperationsMask": 1}}
    tools = admin.context.new_cdp_session(admin.page)
    for step in ("dragEnter", "dragOver", "drop"):
        tools.send("Input.dispatchDragEvent", drag | {"type": step})
    expect(admin.notice("Uploaded 2 files. 1 failed. locked/refused:")).to_be_visible()
    assert box.run("cd drop; cat app/main.py notes; ls app").stdout.split() == [
        "app/main.pynotesempty",
        "main.py",
    ]


def test_files_are_listed_while_a_sandbox_waits_for_disk_space(box, admin):
    def as_waiting(route):
        record = route.fetch().json()
        record["sandbox"] |= {"state": "SANDBOX_STATE_PAUSED", "state_reason": WAITS_FOR_DISK}
        route.fulfill(json=record)

    box.files.write("bulky", "")
    with admin.intercepting(f"**/v1/sandboxes/{box.id}", as_waiting):
        admin.go(f"sandboxes/{box.id}/files")
        expect(admin.main).to_contain_text(WAITS_FOR_DISK)
        expect(admin.button("Delete bulky")).to_be_visible()
