"""OCI image references, in the grammar that Docker and the distribution specification share."""

import re
from typing import NamedTuple

from caisson_lib.base.errors import CaissonError, Reason

DOCKER_HUB = "docker.io"
DOCKER_HUB_HOST = "registry-1.docker.io"
DIGEST = r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}"
_COMPONENT = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REGISTRY = re.compile(r"(?:[a-z0-9.-]+|\[[0-9a-f:]+\])(?::[0-9]{1,5})?")
_REST = re.compile(
    rf"(?P<repository>{_COMPONENT}(?:/{_COMPONENT})*)"
    rf"(?::(?P<tag>\w[\w.-]{{0,127}}))?(?:@(?P<digest>{DIGEST}))?",
    re.ASCII,
)


class Reference(NamedTuple):
    registry: str
    repository: str
    # A tag or a digest.
    version: str

    def __str__(self) -> str:
        return f"{self.registry}/{self.repository}{'@' if self.pinned else ':'}{self.version}"

    @property
    def pinned(self) -> bool:
        return ":" in self.version


def registry_named(host: str) -> str:
    """Docker Hub has three names."""
    host = host.lower()
    return DOCKER_HUB if host in ("index.docker.io", DOCKER_HUB_HOST) else host


def parse_reference(text: str) -> Reference:
    registry, slash, rest = text.strip().partition("/")
    registry = registry.lower()
    if not slash or not (registry == "localhost" or {".", ":"} & set(registry)):
        registry, rest = DOCKER_HUB, text.strip()
    if not _REGISTRY.fullmatch(registry) or not (match := _REST.fullmatch(rest)):
        # It is not quoted, since a common mistake is to put a password in it.
        raise CaissonError(
            Reason.INVALID_ARGUMENT,
            "That is not an image's name. Write [REGISTRY/]NAME[:TAG][@DIGEST], with the name in "
            "lower case, and with no https:// or password, such as python:3.13.",
        )
    registry = registry_named(registry)
    repository = match["repository"]
    if registry == DOCKER_HUB and "/" not in repository:
        repository = f"library/{repository}"
    return Reference(registry, repository, match["digest"] or match["tag"] or "latest")
