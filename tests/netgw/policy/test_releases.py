import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_netgw.policy.releases import npm, pypi
from caisson_netgw.policy.releases.times import ReleaseTimes, entry, parse_time
from caisson_netgw.protocols.json_reader import (
    MAX_VALUE_CHARACTERS,
    JsonReader,
    array_of,
    object_of,
)
from caisson_netgw.protocols.syntax import BadMessage

OLD, NEW, LAST = "2020-01-01T00:00:00Z", "2021-01-01T00:00:00Z", int(parse_time("2020-06-01"))
_values = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=8,
)


def reader(document, size=7, **form):
    data = json.dumps(document, **form).encode()
    return JsonReader(data[at : at + size] for at in range(0, len(data), size))


def scanned(index, document):
    list(index.scan(reader(document)))
    return index


@given(st.dictionaries(st.text(), st.lists(_values, max_size=3)), st.integers(1, 30), st.booleans())
def test_a_document_is_copied_the_same_from_pieces_of_any_size(document, size, spaced):
    source = reader(document, size, ensure_ascii=False, indent=1 if spaced else None)
    members = (
        (key, array_of(source.text() for _ in source.elements())) for key in source.members()
    )
    assert json.loads("".join(object_of(members))) == document


@pytest.mark.parametrize(
    "data",
    [
        *(b"", b"[]", b'{"a":1', b'{"a" 1}', b"{1:1}", b'{"a":1,}', b'{"a":"\xff"}', b'{"a":1x}'),
        b'{"a":' + b"[" * 100_000,
        b'{"a":"%s"}' % (b"a" * 2 * MAX_VALUE_CHARACTERS),
    ],
    ids=len,
)
def test_a_document_that_is_malformed_or_unbounded_is_refused(data):
    source = JsonReader(data[at : at + 65536] for at in range(0, len(data), 65536))
    with pytest.raises(BadMessage):
        list(source.left_out())


@given(st.dictionaries(st.text("123.", min_size=5), st.sampled_from([OLD, NEW, None, "soon"])))
def test_npm_shows_just_the_versions_that_are_known_to_be_old(times):
    document = {
        "versions": {v: {} for v in times},
        "time": times,
        "dist-tags": {v: v for v in times},
    }
    package = scanned(npm.NpmPackage("a", LAST), document)
    shown = json.loads("".join(package.document(reader(document), abbreviated=False)))
    old = {version for version, time in times.items() if time == OLD}
    assert {*shown["versions"]} == {*shown["dist-tags"].values()} == old
    assert {*shown["time"]} == {"modified", *old}


@pytest.mark.parametrize(
    ("old", "latest"),
    [
        (["1.10.0", "1.9.0", "2.0.0-rc.1"], "1.10.0"),
        (["1.0.0-beta.9", "1.0.0-beta.10", "1.0.0-alpha"], "1.0.0-beta.10"),
        (["1.0.0", "9.0.0"], "1.0.0"),
        (["1.0.0", "1.1.0+deprecated"], "1.0.0"),
    ],
)
def test_which_version_becomes_latest(old, latest):
    times = dict.fromkeys(old, OLD) | {"3.0.0": NEW}
    versions = {version: {"deprecated": "deprecated" in version} for version in times}
    document = {"dist-tags": {"latest": "3.0.0"}, "time": times, "versions": versions}
    assert scanned(npm.NpmPackage("a", LAST), document).tags == {"latest": latest}


@pytest.mark.parametrize(
    ("version", "file", "dated"),
    [
        ("1.0.0", "/@s/a/-/a-1.0.0.tgz", True),
        ("1.0.0-rc1", "/@s/a/-/a-1.0.0rc1.tgz", True),
        ("1.0.0", "/@s/a/-/a-1.0.tgz", True),
        ("1.0.0", "/@s/a/-/a-2.0.0.tgz", False),
        ("1.0.0-1", "/@s/a/-/a-1.0.0.tgz", False),
        ("1.0.0", "/b/-/b-1.0.0.tgz", False),
    ],
)
def test_a_version_gives_its_date_to_no_others_file(version, file, dated):
    release = {"dist": {"tarball": f"https://registry.npmjs.org{file}"}}
    document = {"time": {version: OLD}, "versions": {version: release}}
    entries = scanned(npm.NpmPackage("@s/a", LAST), document).entries
    assert entries == entry(file, parse_time(OLD)) * dated


def test_the_abbreviated_document_still_tells_of_install_scripts():
    document = {"time": {"1.0.0": OLD}, "versions": {"1.0.0": {"scripts": {"install": "make"}}}}
    text = scanned(npm.NpmPackage("a", LAST), document).document(reader(document), abbreviated=True)
    assert json.loads("".join(text))["versions"] == {"1.0.0": {"hasInstallScript": True}}


def test_a_wheel_that_was_added_to_an_old_release_is_hidden():
    files = [
        {"filename": "a-b-1.0.tar.gz", "url": "/packages/1", "upload-time": OLD, "yanked": '"><a'},
        {"filename": "a_b-1.0-py3-none-any.whl", "url": "/packages/2", "upload-time": NEW},
        {"filename": "a_b-1.1-py3-none-any.whl", "url": "/packages/3"},
    ]
    document = {"versions": ["1.0", "1.1"], "files": files}
    index = scanned(pypi.SimpleIndex("a-b", LAST), document)
    shown = json.loads("".join(index.json(reader(document))))
    assert shown == {"versions": ["1.0"], "files": files[:1]}
    html = "".join(index.html(reader(document)))
    assert html.count("<a") == 1 and 'data-yanked="&quot;&gt;&lt;a"' in html


def test_pypis_latest_is_neither_yanked_nor_a_prerelease():
    releases = {
        version: [{"upload_time_iso_8601": OLD, "yanked": version == "1.11"}]
        for version in ("1.9", "1.10", "1.11", "2.0rc1", "not-pep-440")
    }
    assert scanned(pypi.JsonApi(LAST), {"releases": releases}).latest == "1.10"


@pytest.mark.parametrize(
    ("filename", "projects"),
    [
        ("Zope.Interface-5.0-1-py3-none-any.whl", ["zope-interface"]),
        ("python-dateutil-2.8.2.tar.gz", ["python-dateutil"]),
        ("a-2-1.0.tar.gz", ["a-2", "a"]),
        ("README", []),
    ],
)
def test_whose_a_file_may_be(filename, projects):
    assert pypi.projects_of(f"/packages/a/b/c/{filename}") == projects


def test_the_oldest_times_are_forgotten_to_make_room():
    times = ReleaseTimes()
    for number in range(5):
        times.remember(str(number), entry(f"/{number}", number) * 50_000)
    assert [times.of(f"/{number}") for number in range(6)] == [None, None, 2, 3, 4, None]
