"""What is uploaded with a Dockerfile."""

import io
import tarfile
from contextlib import nullcontext

import pytest

from caisson._dockerfile.context import Ignored
from caisson._dockerfile.sources import read_sources
from caisson._transfer import links
from caisson.errors import InvalidArgumentError


def uploaded(folder, files, dockerfile=None):
    for name, text in ({"Dockerfile": "FROM debian\n"} | files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    recipe, uploads = read_sources(folder, dockerfile and folder / dockerfile, None)
    content = b"".join(uploads[recipe.dockerfile.context]())
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        return recipe, {each.name for each in archive if each.isfile()} - {"Dockerfile"}


@pytest.mark.parametrize(
    "rules", [".*\nbuild\n!build/keep", "\ufeff.* \r\n\r\n/build/\r\n! build/keep\r\n"]
)
def test_what_is_ignored_never_leaves_this_computer(tmp_path, rules):
    files = dict.fromkeys([".env", "main.py", "build/keep", "build/drop"], "")
    assert uploaded(tmp_path, files | {".dockerignore": rules})[1] == {"main.py", "build/keep"}


def test_a_dockerfiles_own_rules_take_the_place_of_the_folders(tmp_path):
    files = {"a": "", "b": "", ".dockerignore": "a", "ci/app": "", "ci/app.dockerignore": "b\nci"}
    recipe, names = uploaded(tmp_path, files, "ci/app")
    assert names == {"a", ".dockerignore"} and recipe.dockerfile.ignore_rules == b"b\nci"
    assert not uploaded(tmp_path, {})[0].dockerfile.HasField("ignore_rules")


def test_an_ignored_folder_is_entered_only_for_an_exception():
    assert not Ignored("data\n!README").may_keep(["data"])
    assert Ignored("data\n!d*/keep").may_keep(["data"])
    assert Ignored("data\n!**/keep").may_keep(["data", "deep"])


@pytest.mark.parametrize(
    ("rule", "ignored", "kept"),
    [
        (r"secret\.key", "secret.key", "secret-key"),
        (r"\#*\#", "#draft#", "draft"),
        (r"\[id\].js", "[id].js", "i.js"),
        ("[!a]*", "!b", "b"),
        ("[^a]*", "b", "a"),
    ],
)
def test_a_pattern_is_gos(rule, ignored, kept):
    assert [ignored] in Ignored(rule) and [kept] not in Ignored(rule)


def test_what_cannot_be_read_is_named_with_the_fix(tmp_path, monkeypatch):
    def refuse(path):
        raise PermissionError(13, "Permission denied", f"{path}/pgdata")

    # Root can read anything.
    monkeypatch.setattr(type(tmp_path), "iterdir", refuse)
    with pytest.raises(InvalidArgumentError, match=r"pgdata cannot be read.*\.dockerignore"):
        uploaded(tmp_path, {})


@pytest.mark.parametrize("rule", ["**.key", "**/*.key", "d/**.key"])
def test_two_stars_reach_any_depth(rule):
    assert ["d", "e", "a.key"] in Ignored(rule) and ["d", "e", "a.txt"] not in Ignored(rule)


@pytest.mark.parametrize("from_a_guest", [True, False])
@pytest.mark.parametrize("name", ["app", "Dockerfile", ".dockerignore", "image.tar"])
def test_a_build_follows_no_link_that_a_guest_chose(tmp_path, name, from_a_guest):
    private, copied = tmp_path / "private", tmp_path / "copied"
    for folder in (private, copied):
        folder.mkdir()
        (folder / "Dockerfile").write_text("FROM debian\n")
    link = copied / name
    link.unlink(missing_ok=True)
    link.symlink_to(private if name == "app" else private / "Dockerfile")
    if from_a_guest:
        links.mark(link)
    context, archive = link if name == "app" else copied, link if name == "image.tar" else None
    with pytest.raises(PermissionError, match=name) if from_a_guest else nullcontext():
        read_sources(context, None, archive)
