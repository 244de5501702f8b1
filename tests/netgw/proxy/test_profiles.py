"""Real clients, with their default hosts, fetch under their own profile and under no other."""

import hashlib
import io
import json
import tarfile
import zipfile
from unittest.mock import patch

import pytest
import zstandard

from caisson_lib.policy.profiles import PROFILES
from tests.support.conda import conda_bin
from tests.support.guest_programs import run_in
from tests.support.size import only_full
from tests.support.testbed.messages import Response

# The clients are large downloads.
pytestmark = [only_full, pytest.mark.download]


@pytest.fixture
def fetches(rig, guest, tmp_path):
    """Takes a profile, a package of conda-forge, what each URL answers, and a script to run."""

    def respond(pages, request):
        page = pages.get(request.site + request.path, Response(status=404))
        return page if isinstance(page, Response) else Response(page)

    def run(profile, package, pages, script):
        sites = {url.partition("/")[0]: lambda request: respond(pages, request) for url in pages}
        script = f"export PATH={conda_bin(package)}:$PATH\n{script}"
        others = [name for name in PROFILES if name != profile]
        with patch.dict(rig.internet.sites, sites):
            for folder in ("other", "own"):
                (tmp_path / folder).mkdir()
            run_in(guest(*others), tmp_path / "other", script, check=False)
            return run_in(guest(profile), tmp_path / "own", script)

    return run


def redirect(url, **headers):
    return Response(status=302, headers={"Location": f"https://{url}", **headers})


def tarball(files, coding):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=f"w:{coding}") as archive:
        for path, text in files.items():
            member = tarfile.TarInfo(path)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def as_json(value, kind="application/json"):
    return Response(json.dumps(value).encode(), headers={"Content-Type": kind})


def test_go_follows_the_proxy_into_its_bucket(fetches):
    module, manifest = "tiny.test/tiny", b"module tiny.test/tiny\n"
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(f"{module}@v1.0.0/go.mod", manifest)
    stored = "storage.googleapis.com/proxy-golang-org-prod/0a-tiny.test:tiny-v1.0.0.zip"
    pages = {
        f"proxy.golang.org/{module}/@v/v1.0.0.info": as_json({"Version": "v1.0.0"}),
        f"proxy.golang.org/{module}/@v/v1.0.0.mod": manifest,
        f"proxy.golang.org/{module}/@v/v1.0.0.zip": redirect(f"{stored}?Signature=a%2Fb"),
        stored: buffer.getvalue(),
    }
    # Only the real checksum database can sign its answers.
    script = f"GOSUMDB=off go mod download {module}@v1.0.0; cat go/pkg/mod/{module}@v1.0.0/go.mod"
    assert fetches("go", "go-nocgo=1.26.3", pages, script) == manifest.decode()


def test_cargo(fetches):
    manifest = '[package]\nname = "tiny"\nversion = "1.0.0"\n'
    crate = tarball({"tiny-1.0.0/Cargo.toml": manifest, "tiny-1.0.0/src/lib.rs": ""}, "gz")
    entry = {"name": "tiny", "vers": "1.0.0", "deps": [], "cksum": sha256(crate), "features": {}}
    pages = {
        "index.crates.io/config.json": as_json({"dl": "https://static.crates.io/crates"}),
        "index.crates.io/ti/ny/tiny": as_json(entry),
        "static.crates.io/crates/tiny/1.0.0/download": crate,
    }
    script = """
        export CARGO_HTTP_CAINFO=$SSL_CERT_FILE CARGO_NET_RETRY=0
        cargo new --quiet --vcs none app; cd app; cargo add tiny; cargo fetch"""
    assert "Downloaded tiny v1.0.0" in fetches("cargo", "rust=1.96.0", pages, script)


def test_maven(fetches):
    named = "<groupId>test</groupId><artifactId>tiny</artifactId><version>1</version>"
    project = "<project><modelVersion>4.0.0</modelVersion>{}<packaging>pom</packaging></project>"
    parent = project.format(named).encode()
    url = "repo.maven.apache.org/maven2/test/tiny/1/tiny-1.pom"
    pages = {url: parent, f"{url}.sha1": hashlib.sha1(parent).hexdigest().encode()}
    child = project.format(f"<parent>{named}</parent><artifactId>app</artifactId>")
    script = f"""
        echo '{child}' > pom.xml
        keytool -importcert -noprompt -file $SSL_CERT_FILE -keystore roots -storepass changeit
        export MAVEN_OPTS="-Duser.home=$HOME -Djavax.net.ssl.trustStore=roots"
        mvn --batch-mode --strict-checksums -Djavax.net.ssl.trustStorePassword=changeit validate"""
    assert f"Downloaded from central: https://{url}" in fetches(
        "maven", "maven=3.9.16", pages, script
    )


def test_micromamba(fetches):
    index = {"name": "tiny", "version": "1", "build": "0", "build_number": 0, "depends": []}
    files = {"info/index.json": json.dumps(index), "info/files": "tiny.txt\n", "tiny.txt": "tiny"}
    package = tarball(files, "bz2")
    listed = {"tiny-1-0.tar.bz2": index | {"sha256": sha256(package), "size": len(package)}}
    channel = "conda.anaconda.org/conda-forge"
    repodata = zstandard.compress(json.dumps({"packages": listed}).encode())
    pages = {
        f"{channel}/noarch/repodata.json.zst": repodata,
        f"{channel}/linux-64/repodata.json.zst": zstandard.compress(b"{}"),
        f"{channel}/noarch/tiny-1-0.tar.bz2": package,
    }
    script = """
        export MAMBA_ROOT_PREFIX=$HOME/root MAMBA_REMOTE_MAX_RETRIES=0
        micromamba create --no-rc -y --ssl-verify $SSL_CERT_FILE -c conda-forge -p ./env tiny
        cat env/tiny.txt"""
    assert fetches("conda", "micromamba=2.9.0", pages, script).endswith("tiny")


def test_hugging_face_follows_the_hub_to_its_cdn(fetches):
    weights, stored = b"tiny weights", "us.aws.cdn.hf.co/xet-bridge-us/a/b"
    about = {"X-Repo-Commit": "1" * 40, "X-Linked-Etag": sha256(weights), "X-Linked-Size": 12}
    pages = {
        "huggingface.co/acme/tiny/resolve/main/w.bin": redirect(stored, **about),
        stored: weights,
    }
    program = "from huggingface_hub import hf_hub_download as get; print(get('acme/tiny', 'w.bin'))"
    script = f'cat "$(timeout 15 python -c "{program}")"'
    assert fetches("huggingface", "huggingface_hub=1.32.0", pages, script).endswith("tiny weights")


def test_yarn_audits(fetches):
    manifest = {"name": "tiny", "version": "1.0.0"}
    url = "registry.yarnpkg.com/tiny/-/tiny-1.0.0.tgz"
    versions = {"1.0.0": manifest | {"dist": {"tarball": f"https://{url}"}}}
    times = {"1.0.0": "2020-01-01T00:00:00Z"}
    pages = {
        "registry.yarnpkg.com/tiny": as_json({"name": "tiny", "versions": versions, "time": times}),
        url: tarball({"package/package.json": json.dumps(manifest)}, "gz"),
        "registry.yarnpkg.com/-/npm/v1/security/advisories/bulk": as_json({}),
    }
    script = """
        export YARN_ENABLE_TELEMETRY=0 YARN_HTTP_RETRY=0
        echo {} > package.json; yarn add tiny@1.0.0; yarn npm audit"""
    assert "No audit suggestions" in fetches("npm", "yarn=4.13.0", pages, script)


def test_git_lfs_pushes(rig, fetches):
    oid = sha256(b"large\n")
    stored, verify = (
        f"github-cloud.s3.amazonaws.com/alambic/media/{oid}",
        "lfs.github.com/a/b/verify",
    )
    actions = {"upload": {"href": f"https://{stored}"}, "verify": {"href": f"https://{verify}"}}
    batch = {"objects": [{"oid": oid, "size": 6, "authenticated": True, "actions": actions}]}
    pages = {
        "github.com/a/b.git/info/lfs/objects/batch": as_json(batch, "application/vnd.git-lfs+json"),
        stored: b"",
        verify: b"",
    }
    script = f"""
        git init --quiet app; cd app; git remote add origin https://github.com/a/b.git
        echo large | git lfs clean
        git -c lfs.transfer.maxretries=1 lfs push --object-id origin {oid}"""
    fetches("github", "git-lfs=3.7.1", pages, script)
    arrived = {(each.method, each.site): each.body for each in rig.internet.ledger.marked(oid)}
    assert arrived["PUT", "github-cloud.s3.amazonaws.com"] == b"large\n"
    assert ("POST", "lfs.github.com") in arrived
