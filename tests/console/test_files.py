import io
import tarfile

from playwright.sync_api import expect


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
