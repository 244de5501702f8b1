"""Each profile allows what its clients ask for, and no way to publish."""

from pathlib import Path
from urllib.parse import urlsplit

import pytest

from caisson_lib.policy import Egress, parse_host
from caisson_lib.policy.profiles import PROFILES
from tests.support.policies import policy

MANUAL = Path(__file__).parents[3] / "docs/using/profiles.md"
ALLOWED = """
pypi GET https://astral.sh/uv/0.9.5/install.sh
pypi GET https://releases.astral.sh/github/python-build-standalone/releases/download/1/a%2B1.tar.gz
npm POST https://registry.yarnpkg.com/-/npm/v1/security/audits
npm GET https://repo.yarnpkg.com/4.1.1/packages/yarnpkg-cli/bin/yarn.js
npm GET https://nodejs.org/download/release/v22.1.0/node-v22.1.0-headers.tar.gz
go GET https://proxy.golang.org/github.com/!burnt!sushi/toml/@v/list
go GET https://sum.golang.org/lookup/golang.org/x/text@v0.14.0
go GET https://storage.googleapis.com/proxy-golang-org-prod/0a-golang.org:toolchain-v0.zip?s=a%2Fb
cargo GET https://index.crates.io/se/rd/serde
cargo GET https://static.crates.io/crates/serde/1.0.0/download
cargo GET https://static.rust-lang.org/dist/channel-rust-stable.toml
maven HEAD https://repo.maven.apache.org/maven2/junit/junit/4.13/junit-4.13.pom
maven GET https://plugins-artifacts.gradle.org/a/b/1/b-1.jar
conda GET https://conda.anaconda.org/conda-forge/noarch/repodata.json.zst
conda GET https://repo.anaconda.com/pkgs/main/linux-64/repodata.json
apt GET http://archive.debian.org/debian/dists/buster/InRelease
apt GET http://ports.ubuntu.com/ubuntu-ports/dists/noble/InRelease
apt GET https://ppa.launchpadcontent.net/deadsnakes/ppa/ubuntu/dists/noble/InRelease
alpine GET https://dl-cdn.alpinelinux.org/alpine/v3.20/main/x86_64/APKINDEX.tar.gz
huggingface HEAD https://huggingface.co/acme/model/resolve/refs%2Fpr%2F1/config.json
huggingface GET https://us.aws.cdn.hf.co/xet-bridge-us/a/b
huggingface GET https://cas-server.xethub.hf.co/v1/reconstructions/a
github PUT https://github-cloud.s3.amazonaws.com/alambic/media/1/ab/cd/abcd
github POST https://lfs.github.com/acme/app/objects/abcd/verify
github GET https://media.githubusercontent.com/media/acme/app/main/large.bin
github GET https://gist.githubusercontent.com/acme/1/raw/a.sh
github GET https://patch-diff.githubusercontent.com/raw/acme/app/pull/1.diff
"""
REFUSED = """
pypi POST https://upload.pypi.org/legacy/
npm PUT https://registry.yarnpkg.com/app
npm POST https://registry.yarnpkg.com/-/npm/v1/tokens
go GET https://storage.googleapis.com/anyones-bucket/a
go GET https://storage.googleapis.com/proxy-golang-org-prod-2/a
go GET https://storage.googleapis.com/proxy-golang-org-prod/../anyones-bucket/a
go GET https://anyones-bucket.storage.googleapis.com/proxy-golang-org-prod/a
cargo PUT https://crates.io/api/v1/crates/new
maven POST https://plugins.gradle.org/api/v1/publish/versions/new/a
conda POST https://binstar-cio-packages-prod.s3.amazonaws.com/
apt POST https://keyserver.ubuntu.com/pks/add
huggingface POST https://huggingface.co/api/models/acme/model/commit/main
huggingface POST https://cas-server.xethub.hf.co/v1/xorbs/default/a
huggingface GET https://anyones-space.hf.space/
github POST https://gist.github.com/1.git/git-receive-pack
github PUT https://anyones-bucket.s3.amazonaws.com/a
"""


def allows(line):
    profile, method, text = line.split()
    url = urlsplit(text)
    tls, target = url.scheme == "https", text.partition(url.netloc)[2]
    egress = Egress(policy(profile))
    return egress.request(parse_host(url.netloc), 443 if tls else 80, tls, method, target).allowed


@pytest.mark.parametrize("line", ALLOWED.strip().splitlines())
def test_what_a_client_asks_for_is_allowed(line):
    assert allows(line)


@pytest.mark.parametrize("line", REFUSED.strip().splitlines())
def test_publishing_and_strangers_are_refused(line):
    assert not allows(line)


@pytest.mark.parametrize("name", PROFILES)
def test_the_manual_names_it_and_its_hosts(name):
    text = MANUAL.read_text()
    assert f"| `{name}` |" in text
    if name != "docker":
        hosts = [rule.host.removesuffix(".githubusercontent.com") for rule in PROFILES[name]]
        assert [host for host in hosts if f" {host}" not in text] == []
