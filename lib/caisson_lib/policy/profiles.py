"""Named sets of rules. The package registries are read-only, so that nothing is published."""

from caisson_proto.api.v1.policy_pb2 import Rule


def _read_only(*hosts: str) -> list[Rule]:
    return [Rule(host=host, methods=["GET", "HEAD"]) for host in hosts]


PROFILES = {
    "pypi": _read_only("pypi.org", "files.pythonhosted.org"),
    "npm": [
        *_read_only("registry.npmjs.org", "registry.yarnpkg.com"),
        # `npm install` asks for security advisories.
        Rule(host="registry.npmjs.org", methods=["POST"], paths=["/-/npm/v1/security"]),
    ],
    "apt": _read_only(
        "deb.debian.org",
        "security.debian.org",
        "archive.ubuntu.com",
        "*.archive.ubuntu.com",
        "security.ubuntu.com",
    ),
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
        ),
    ],
}
