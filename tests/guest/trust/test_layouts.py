"""Each family's files gain the root and keep their own, and are as before once it is removed."""

import os
import ssl
from pathlib import Path

import pytest

from caisson_guest.containers import root_files
from caisson_guest.trust import BUNDLE, JAVA_STORE, adding, removing, variables
from caisson_guest.trust.formats import jks, pem
from caisson_guest.trust.tree import Editor, inside, state_of

pytestmark = pytest.mark.root

DEBIAN = "/etc/ssl/certs/ca-certificates.crt"
RED_HAT = "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem"
SUSE = "/var/lib/ca-certificates/ca-bundle.pem"
PEM, JKS = object(), object()
# The files, with a string for a link; the name that the system's clients read; and its anchor.
LAYOUTS = {
    "debian": (
        {DEBIAN: PEM, "/etc/ssl/certs/java/cacerts": JKS},
        DEBIAN,
        "/usr/local/share/ca-certificates/caisson.crt",
    ),
    "alpine": (
        {DEBIAN: PEM, "/etc/ssl/cert.pem": "certs/ca-certificates.crt"},
        "/etc/ssl/cert.pem",
        "/usr/local/share/ca-certificates/caisson.crt",
    ),
    "red-hat": (
        {
            RED_HAT: PEM,
            "/etc/pki/ca-trust/extracted/java/cacerts": JKS,
            "/etc/pki/tls/certs/ca-bundle.crt": RED_HAT,
            "/etc/ssl/certs": "../pki/tls/certs",
        },
        "/etc/pki/tls/certs/ca-bundle.crt",
        "/etc/pki/ca-trust/source/anchors/caisson.crt",
    ),
    "suse": (
        {
            SUSE: PEM,
            "/var/lib/ca-certificates/java-cacerts": JKS,
            "/var/lib/ca-certificates/pem/Own.pem": PEM,
            "/etc/pki/trust/anchors/own.pem": PEM,
            "/etc/ssl/ca-bundle.pem": SUSE,
            "/etc/ssl/certs": "/var/lib/ca-certificates/pem",
        },
        "/etc/ssl/ca-bundle.pem",
        "/etc/pki/trust/anchors/caisson.crt",
    ),
}


@pytest.fixture
def make(tmp_path, sites):
    contents = {PEM: sites["own"].pem, JKS: jks.new({b"own": sites["own"].der})}

    def make(files):
        for name, state in files.items():
            path = tmp_path / "tree" / name.lstrip("/")
            path.parent.mkdir(parents=True, exist_ok=True)
            state = contents.get(state, state)
            path.symlink_to(state) if isinstance(state, str) else path.write_bytes(state)
        (tmp_path / "tree").mkdir(exist_ok=True)
        return inside(tmp_path / "tree")

    return make


@pytest.fixture
def trusted_by(sites):
    def trusted_by(path):
        if (content := Path(path).read_bytes()).startswith(jks.MAGIC):
            return {name for name, site in sites.items() if site.der in content}
        roots = ssl.create_default_context(cafile=path).get_ca_certs(binary_form=True)
        return {name for name, site in sites.items() if site.der in roots}

    return trusted_by


def everything():
    paths = (os.path.join(top, n) for top, folders, files in os.walk("/") for n in folders + files)
    found = {}
    for path in paths:
        status = os.lstat(path)
        state = None if os.path.isdir(path) and not os.path.islink(path) else state_of(path)
        found[path] = state, status.st_mode, status.st_uid, status.st_mtime_ns
    return found


@pytest.mark.parametrize("family", LAYOUTS)
def test_the_root_is_added_to_the_familys_own(make, trust, trusted_by, family):
    files, bundle, anchor = LAYOUTS[family]
    with make(files):
        before, editor = everything(), Editor()
        gateway = adding.add(trust, {}, editor)
        for store in (bundle, gateway["SSL_CERT_FILE"], JAVA_STORE):
            assert trusted_by(store) == {"own", "gateway"}
        assert os.path.samefile(bundle, BUNDLE)
        assert (
            trusted_by(anchor)
            == trusted_by(f"/etc/ssl/certs/{trust.subject_hash}.0")
            == {"gateway"}
        )
        assert variables.installed() == gateway

        adding.add(trust, {}, again := Editor())
        assert not again.after

        removing.remove(removing.record_of(editor, trust.root_pem))
        assert everything() == before


@pytest.mark.parametrize("files", [{}, {DEBIAN: b""}, {DEBIAN: "/gone/bundle"}])
def test_an_image_with_no_roots_gets_public_ones(make, trust, trusted_by, files):
    with make(files):
        before, editor = everything(), Editor()
        adding.add(trust, {}, editor)
        for store in (DEBIAN, BUNDLE, JAVA_STORE):
            assert trusted_by(store) == {"public", "gateway"}
        removing.remove(removing.record_of(editor, trust.root_pem))
        assert everything() == before


def test_a_template_of_an_earlier_release_gets_its_roots_back(make, trust, trusted_by, sites):
    alone = jks.new({b"caisson": sites["gateway"].der})
    with make({RED_HAT: PEM, DEBIAN: b"\n" + trust.root_pem, "/etc/ssl/certs/java/cacerts": alone}):
        adding.add(trust, {})
        assert trusted_by(DEBIAN) == trusted_by(JAVA_STORE) == {"own", "gateway"}


def test_a_new_authority_replaces_the_earlier(make, trust, trusted_by, sites):
    with make(LAYOUTS["debian"][0]):
        adding.add(trust._replace(root_pem=sites["public"].pem), {})
        adding.add(trust, {})
        assert trusted_by(DEBIAN) == trusted_by(JAVA_STORE) == {"own", "gateway"}


def test_a_bundle_that_the_image_names_gets_it_too(make, trust, trusted_by):
    with make({"/app/roots.pem": PEM}):
        adding.add(trust, {"REQUESTS_CA_BUNDLE": "/app/roots.pem", "PIP_CERT": "/absent"})
        assert trusted_by("/app/roots.pem") == {"own", "gateway"}
        assert 'REQUESTS_CA_BUNDLE="/app/roots.pem"' in Path("/etc/environment").read_text()
        assert not os.path.exists("/absent")


def test_no_link_leads_out_and_no_pipe_is_opened(make, trust, trusted_by, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "bundle").write_text("mine")
    links = {DEBIAN: f"{outside}/bundle", "/etc/profile.d": "../../outside", "/etc/skel": "skel"}
    with make(links):
        os.mkfifo("/etc/environment")
        os.mkfifo("/etc/passwd")
        adding.add(trust, {})
        assert trusted_by(BUNDLE) == {"public", "gateway"}
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"bundle": "mine"}


def test_only_homes_of_people_get_chromiums_file_and_own_it(make, trust):
    accounts = {"/home/app": 100, "/srv/web": 1000, "/srv/empty": 1001, "/var/lib/db": 70}
    passwd = "".join(f"u{uid}:x:{uid}:{uid}::{home}:/bin/sh\n" for home, uid in accounts.items())
    with make({"/etc/passwd": passwd.encode(), "/srv/web/a": b"", "/var/lib/db/a": b""}):
        for home, uid in accounts.items():
            os.makedirs(home, exist_ok=True)
            os.chown(home, uid, uid)
        adding.add(trust, {})
        lists = {home: Path(home, ".pki/nssdb/pkcs11.txt") for home in accounts}
        owners = {home: path.stat().st_uid for home, path in lists.items() if path.exists()}
        assert owners == {"/home/app": 100, "/srv/web": 1000}


def test_what_a_step_adds_to_a_store_stays(make, trust, sites):
    with make({}):
        adding.add(trust, {}, editor := Editor())
        record = removing.record_of(editor, trust.root_pem)
        for path, more in ((DEBIAN, sites["own"].pem), ("/etc/environment", b"A=1\n")):
            with open(path, "ab") as file:
                file.write(more)
        removing.remove(record)
        files = {path: state for path, (state, *_) in everything().items() if state is not None}
        assert files == {DEBIAN: sites["own"].pem, "/etc/environment": b"A=1\n"}
        assert pem.certificates(files[DEBIAN]) == [sites["own"].der]


@pytest.mark.parametrize("named", [True, False])
def test_a_step_finds_no_folder_in_the_way_of_its_own(make, trust, tmp_path, monkeypatch, named):
    monkeypatch.setattr(adding, "installed", lambda: trust)
    make({"/etc/passwd": b"app:x:0:0::/home/app:/bin/sh\n"})
    tree, journal = tmp_path / "tree", str(tmp_path / "journal")
    (tree / "home/app").mkdir(parents=True)
    folders = ["/etc/sudoers.d", "/etc/ssl", "/usr/local/share/ca-certificates"]
    command = f"mkdir /etc/own {' '.join(folders) if named else ''}"
    gateway = root_files.lend(str(tree), {}, command, journal, is_step=True)
    assert [(tree / each[1:]).exists() for each in folders] == [not named] * 3
    assert not list((tree / "home/app").iterdir())
    with inside(tree):
        assert trust.root_pem in Path(gateway["SSL_CERT_FILE"]).read_bytes()
