"""A folder's archive comes from the guest, and may hold anything."""

import io
import os
import stat
import tarfile
import tempfile
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest
from hypothesis import find, given, settings
from hypothesis import strategies as st

from caisson import errors
from caisson._model import safe_names
from caisson._model.tar import Entry, TarParser
from caisson._transfer import extract, links
from caisson._transfer.extract import FileExtractor, FolderExtractor
from caisson._transfer.pack import pack_folder

FILE, FOLDER, SYMLINK, HARDLINK = tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE
END = bytes(1024)


def member(name, kind=FILE, target="", mode=0o644, data=b"guest", form=tarfile.PAX_FORMAT):
    header = tarfile.TarInfo(name)
    header.type, header.linkname, header.mode = kind, target, mode
    data = data if kind == FILE else b""
    header.size = len(data)
    return header.tobuf(form) + data + bytes(-len(data) % 512)


def extract_archive(archive, destination, step=700):
    with closing(FolderExtractor(destination)) as folder:
        for start in range(0, len(archive), step):
            folder.write(archive[start : start + step])
        return folder.commit()


def census(root, without=None):
    """Everything below `root`, with all that a write, a link or a chmod would change."""
    found = {}
    for parent, folders, files in os.walk(root):
        folders[:] = [name for name in folders if Path(parent, name) != without]
        for path in (Path(parent, name) for name in folders + files):
            status = path.lstat()
            if stat.S_ISREG(status.st_mode):
                content = (path.read_bytes(), status.st_nlink, int(status.st_mtime))
            else:
                content = os.readlink(path) if path.is_symlink() else None
            found[str(path.relative_to(root))] = (status.st_mode, content)
    return found


@contextmanager
def world():
    """A destination with links out of it, set deep enough that no escape leaves the test's root."""
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        beside = root.joinpath(*"p" * 24)
        destination, outside = beside / "destination", beside / "outside"
        destination.mkdir(parents=True)
        outside.mkdir()
        (outside / "secret").write_text("mine")
        (destination / "door").symlink_to(outside)
        (destination / "window").symlink_to(outside / "secret")
        os.link(outside / "secret", destination / "twin")
        yield root, destination, outside


WORDS = st.sampled_from(["a", "b", ".", "..", "door", "window", "twin", "outside", "secret"])
PATHS = st.builds(
    lambda start, words: start + "/".join(words),
    st.sampled_from(["", "", "", "", "OUTSIDE/"]),
    st.lists(WORDS, min_size=1, max_size=3),
)
KINDS = st.sampled_from([FILE, FILE, FOLDER, SYMLINK, SYMLINK, HARDLINK, tarfile.FIFOTYPE])
MODES = st.sampled_from([0, 0o644, 0o4755, 0o7777])
FORMS = st.sampled_from([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
# Most archives with `..` in a name are refused whole, so half are drawn without any.
TAME_PATHS = PATHS.filter(lambda path: ".." not in path and "OUTSIDE" not in path)
ARCHIVES = st.one_of(
    st.lists(st.tuples(paths, KINDS, PATHS, MODES, FORMS), max_size=5)
    for paths in (PATHS, TAME_PATHS)
)


def harm(entries, unpack=extract_archive):
    """What unpacking did that it must never do."""
    with world() as (root, destination, outside):
        archive = b"".join(
            member(
                name.replace("OUTSIDE", str(outside)),
                kind,
                target.replace("OUTSIDE", str(outside)),
                mode,
                form=form,
            )
            for name, kind, target, mode, form in entries
        )

        def surroundings():
            # Replacing `twin` rightly takes one link from the file outside.
            return {
                name: (mode, content[::2] if isinstance(content, tuple) else content)
                for name, (mode, content) in census(root, without=destination).items()
            }

        before, old = surroundings(), census(destination)
        with suppress(errors.CaissonError, OSError, KeyError, tarfile.TarError, RecursionError):
            unpack(archive + END, destination)
        if surroundings() != before or (outside / "secret").stat().st_nlink > 2:
            return "wrote outside"
        for name, (mode, _) in census(destination).items() - old.items():
            if stat.S_ISLNK(mode):
                # The destination's own links are its owner's business.
                for own in ("door", "window"):
                    if old[own] == census(destination).get(own):
                        (destination / own).unlink()
                if not Path(os.path.realpath(destination / name)).is_relative_to(destination):
                    with suppress(OSError):
                        links.refuse_marked(destination / name)
                        return "made a link out that a later copy would follow"
            elif mode & 0o7022 or not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
                return "made something special"
    return None


@settings(max_examples=400)
@given(ARCHIVES)
def test_no_archive_does_harm(entries):
    assert harm(entries) is None


def test_control_the_same_archives_escape_from_plain_tarfile():
    def plainly(archive, destination):
        with tarfile.open(fileobj=io.BytesIO(archive)) as opened:
            opened.extraction_filter = lambda entry, _: entry
            opened.extractall(destination)

    assert find(
        ARCHIVES, lambda entries: harm(entries, plainly) == "wrote outside", settings=settings()
    )


def entry(name, kind=FILE, target=""):
    return name, kind, target, 0o644, tarfile.PAX_FORMAT


def split_only(name):
    return name.split("/")


@pytest.mark.parametrize(
    ("module", "guard", "off", "entries"),
    [
        (safe_names, "parts_of", split_only, [entry("../../outside/new")]),
        (safe_names, "parts_of", split_only, [entry("a", HARDLINK, "../../outside/secret")]),
        (extract, "_is_link", lambda _: False, [entry("door/secret")]),
        (safe_names, "link_stays_inside", lambda *_: True, [entry("a", SYMLINK, "OUTSIDE/secret")]),
        (
            safe_names,
            "link_stays_inside",
            lambda *_: True,
            [entry("a", SYMLINK, "."), entry("b", SYMLINK, "a/../outside")],
        ),
    ],
)
def test_control_each_guard_is_needed(monkeypatch, module, guard, off, entries):
    assert harm(entries) is None
    monkeypatch.setattr(module, guard, off)
    assert harm(entries)


def test_an_honest_folder_arrives_as_it_was(tmp_path):
    source = tmp_path / "source"
    deep = source / ("long-" * 40) / "naïve 日本語"
    deep.mkdir(parents=True)
    (source / "empty").mkdir(mode=0o700)
    (deep / "big").write_bytes(os.urandom(1_200_001))
    (source / os.fsdecode(b"not-utf8-\xff")).touch(mode=0o600)
    (source / "script").write_text("#!/bin/sh")
    (source / "script").chmod(0o755)
    (deep / "up").symlink_to("../../script")
    (source / "dangling").symlink_to("long-" * 40 + "/nothing")
    (source / "python").symlink_to("/usr/bin/python3")
    (source / "beside").symlink_to("../../elsewhere")
    archive = b"".join(pack_folder(source, {}))
    download = extract_archive(archive, tmp_path / "made/copy", step=65536)
    assert census(tmp_path / "made/copy") == census(source)
    assert (download.size, download.skipped) == (1_200_010, {})


def test_a_copy_merges_into_what_is_there_and_names_what_it_left_out(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/kept").write_text("old")
    (tmp_path / "a/replaced").write_text("old")
    archive = member("a/replaced") + member("null", tarfile.CHRTYPE) + member("a/./replaced")
    assert set(extract_archive(archive + END, tmp_path).skipped) == {"null", "a/./replaced"}
    assert sorted(census(tmp_path)) == ["a", "a/kept", "a/replaced"]
    assert [(tmp_path / "a" / name).read_text() for name in ("kept", "replaced")] == [
        "old",
        "guest",
    ]


def test_packing_names_what_it_leaves_out(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "file").touch()
    skipped = {}
    assert parse(b"".join(pack_folder(tmp_path, skipped)), 512) == [["file", b""]]
    assert list(skipped) == ["pipe"]


@pytest.mark.parametrize("way", ["out", "near", "own"])
def test_a_later_copy_follows_no_link_of_a_guests_out(way):
    with world() as (_, destination, outside):
        extract_archive(
            member("out", SYMLINK, str(outside)) + member("near", SYMLINK, "out") + END, destination
        )
        (destination / "own").symlink_to(destination / "near")
        with pytest.raises(PermissionError, match="came from a sandbox"):
            FileExtractor(destination / way / "new", 0o644)
        with pytest.raises(PermissionError, match="came from a sandbox"):
            FolderExtractor(destination / way)
        assert list(census(outside)) == ["secret"]
        # The control: without its mark it is followed, like any link of the user's.
        os.utime(destination / "out", follow_symlinks=False)
        extract_archive(member("new") + END, destination / way)
        assert (outside / "new").exists()


def test_where_a_link_cannot_be_marked_it_is_left_out_and_named(tmp_path, monkeypatch):
    monkeypatch.setattr(links, "CAN_MARK", False)
    archive = member("out", SYMLINK, "/etc") + member("in", SYMLINK, "a") + END
    assert (list(extract_archive(archive, tmp_path).skipped), list(census(tmp_path))) == (
        ["out"],
        ["in"],
    )


def extended(body, kind=tarfile.XHDTYPE, size=None):
    header = tarfile.TarInfo("extended")
    header.type, header.size = kind, len(body) if size is None else size
    return header.tobuf(tarfile.GNU_FORMAT) + body + bytes(-len(body) % 512)


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        (b"", "stops short"),
        (member("cut", data=bytes(5000))[:2000], "stops short"),
        (b"x" * 512, "damaged header"),
        (extended(b"", size=1 << 40), "over 64 KiB"),
        (extended(b"", tarfile.GNUTYPE_LONGNAME, size=1 << 40), "over 64 KiB"),
        (extended(b"", size=-512), "over 64 KiB"),
        (extended(b"6 a=b\n") * 9, "too many"),
        (extended(b"0 a=b\n"), "damaged extended"),
        (extended(b"13 size=-512\n") + member("f"), "impossible size"),
        (member("sparse", tarfile.GNUTYPE_SPARSE), "unknown type"),
        (member("d/" * 300 + "f"), "levels deep"),
        (member("/etc/passwd"), "unsafe name"),
        (END + bytes(2 << 20), "after its end"),
        (member("folder") + END, "same name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_archive_changes_nothing(tmp_path, rest, cause):
    (tmp_path / "file").write_text("old")
    (tmp_path / "folder").mkdir()
    before = census(tmp_path)
    with pytest.raises((errors.CaissonError, FileExistsError), match=cause):
        extract_archive(member("file") + rest, tmp_path, step=65536)
    assert census(tmp_path) == before


def parse(archive, step):
    parser, found = TarParser(), []
    for start in range(0, len(archive), step):
        for item in parser.feed(archive[start : start + step]):
            if isinstance(item, Entry):
                found.append([item.name, b""])
            else:
                found[-1][1] += item
    parser.finish()
    return found


NAMES = st.text("aé/=\n 1", min_size=1, max_size=150).map(lambda name: name + "z")


@given(st.lists(st.tuples(NAMES, st.binary(max_size=600)), max_size=3), FORMS, st.integers(1, 999))
def test_the_parser_reads_what_tarfile_writes_however_it_is_split(files, form, step):
    archive = b"".join(member(name, data=data, form=form) for name, data in files) + END
    assert parse(archive, step) == [list(file) for file in files]


@given(st.binary(max_size=40) | st.from_regex(rb"([0-9]{1,2} (size|path)=.{0,5}\n){1,3}"))
def test_any_extended_header_is_read_or_refused(body):
    with suppress(errors.GuestFaultError):
        assert parse(extended(body) + member("f") + END, 512)


def test_a_file_is_not_written_through_a_link():
    with world() as (_, destination, outside):
        with pytest.raises(FileExistsError):
            FileExtractor(destination / "window", 0o644)
        with closing(FileExtractor(destination / "twin", 0o644)) as file:
            file.write(b"guest")
            file.commit()
        assert (destination / "twin").read_text() == "guest"
        assert (outside / "secret").read_text() == "mine"


@pytest.mark.parametrize("name", ["..\\a", "C:a", "a:stream", "a/NUL", "com1.txt", "a./b", ".. /a"])
def test_names_that_windows_would_take_as_something_else(name):
    assert not safe_names.is_plain_on_windows(name)
    assert safe_names.is_plain_on_windows("../console/a.b c")
