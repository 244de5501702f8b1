"""Named sets of rules. The package registries are read-only, so that nothing is published."""

from caisson_proto.api.v1.policy_pb2 import Rule


def _read_only(*hosts: str) -> list[Rule]:
    return [Rule(host=host, methods=["GET", "HEAD"]) for host in hosts]


def _read_only_below(host: str, path: str) -> Rule:
    """For a host that also serves strangers."""
    return Rule(host=host, methods=["GET", "HEAD"], paths=[path])


PROFILES = {
    "pypi": [
        *_read_only("pypi.org", "files.pythonhosted.org"),
        # uv's installer, and the Pythons that uv installs.
        *_read_only("astral.sh", "releases.astral.sh"),
    ],
    "npm": [
        *_read_only("registry.npmjs.org", "registry.yarnpkg.com"),
        # `npm install` and `yarn audit` ask for security advisories.
        Rule(host="registry.npmjs.org", methods=["POST"], paths=["/-/npm/v1/security"]),
        Rule(host="registry.yarnpkg.com", methods=["POST"], paths=["/-/npm/v1/security"]),
        # Corepack's Yarn, and the headers that node-gyp builds against.
        *_read_only("repo.yarnpkg.com", "nodejs.org"),
    ],
    "go": [
        *_read_only("proxy.golang.org", "sum.golang.org"),
        # The proxy redirects here for large modules and for toolchains.
        _read_only_below("storage.googleapis.com", "/proxy-golang-org-prod"),
    ],
    "cargo": [
        *_read_only("index.crates.io", "static.crates.io", "crates.io"),
        *_read_only("sh.rustup.rs", "static.rust-lang.org"),
    ],
    "maven": [
        *_read_only("repo.maven.apache.org", "repo1.maven.org"),
        *_read_only("plugins.gradle.org", "plugins-artifacts.gradle.org"),
    ],
    "conda": _read_only(
        "conda.anaconda.org",
        "repo.anaconda.com",
        # Channels that are not on the CDN redirect here.
        "binstar-cio-packages-prod.s3.amazonaws.com",
    ),
    "apt": [
        *_read_only("deb.debian.org", "security.debian.org", "archive.debian.org"),
        *_read_only("archive.ubuntu.com", "*.archive.ubuntu.com", "security.ubuntu.com"),
        *_read_only("ports.ubuntu.com", "old-releases.ubuntu.com"),
        # PPAs, and where add-apt-repository finds one and its key.
        *_read_only("ppa.launchpadcontent.net", "ppa.launchpad.net"),
        *_read_only("api.launchpad.net", "keyserver.ubuntu.com"),
        _read_only_below("launchpad.net", "/api"),
    ],
    "alpine": _read_only("dl-cdn.alpinelinux.org"),
    # Files come from names below hf.co, which differ by region and change often.
    "huggingface": _read_only("huggingface.co", "hf.co", "*.hf.co"),
    "docker": [
        # Each registry, then the hosts to which it redirects for tokens and layers.
        *_read_only(
            "registry-1.docker.io",
            "auth.docker.io",
            "production.cloudflare.docker.com",
            "production.cloudfront.docker.com",
            "docker-images-prod.6aa30f8b08e16409b46e0173d6de2f56.r2.cloudflarestorage.com",
        ),
        *_read_only("ghcr.io", "pkg-containers.githubusercontent.com"),
        *_read_only("quay.io", "*.quay.io"),
        *_read_only("mcr.microsoft.com", "*.data.mcr.microsoft.com"),
        *_read_only(
            "public.ecr.aws", "d2glxqk2uabbnd.cloudfront.net", "d5l0dvt14r5h8.cloudfront.net"
        ),
        # A client that has logged in may ask for its token with OAuth's POST.
        Rule(host="auth.docker.io", methods=["POST"], paths=["/token"]),
        Rule(host="ghcr.io", methods=["POST"], paths=["/token"]),
    ],
    "github": [
        Rule(host="github.com"),
        Rule(host="api.github.com"),
        Rule(host="uploads.github.com"),
        *_read_only(
            "codeload.github.com",
            "raw.githubusercontent.com",
            "objects.githubusercontent.com",
            "release-assets.githubusercontent.com",
            "github-cloud.githubusercontent.com",
            "media.githubusercontent.com",
            "patch-diff.githubusercontent.com",
            "gist.github.com",
            "gist.githubusercontent.com",
        ),
        # Git LFS puts an object in the bucket, and then has it verified.
        Rule(host="github-cloud.s3.amazonaws.com", methods=["GET", "HEAD", "PUT"]),
        Rule(host="lfs.github.com"),
    ],
}
