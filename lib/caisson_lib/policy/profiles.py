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
