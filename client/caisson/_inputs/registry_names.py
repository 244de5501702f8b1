"""Which registries a build may pull from, as far as its texts show without being evaluated.

A text is a Dockerfile, an image's name, or a build argument as VALUE or NAME=VALUE.
"""

import re
from collections.abc import Collection, Iterable

DOCKER_HUB = "docker.io"
_HUB_NAMES = (DOCKER_HUB, "index.docker.io", "registry-1.docker.io")
_HOST = r"(?:[a-z0-9][a-z0-9.-]*|\[[0-9a-f:]+\])(?::[0-9]+)?"
_VARIABLE = r"\$(?:\w+|\{[^}\s]*\})"
_MAX_VARIABLES = 4
_IMAGE = re.compile(
    r"""(?:^[ \t]*from\s+(?:--\S+\s+)*|\bfrom=|^#[ \t]*syntax *= *)["']?([^\s,"']+)""", re.M
)
_STAGE = re.compile(r"^[ \t]*from\s.*\sas[ \t]+(\S+)")
_DEFAULT = re.compile(r"""^[ \t]*arg[ \t]+\w+=["']?([^\s"']+)""", re.M)


def image_registries(texts: Iterable[str]) -> set[str]:
    """Those of the names that stand where an image may."""
    found = set()
    for text in map(_plain, texts):
        images, stages = set[str](), set[str]()
        for line in text.splitlines():
            images |= set(_IMAGE.findall(line)) - stages
            stages.update(_STAGE.findall(line))
        if len(text.split()) == 1:
            images.add(text.rpartition("=")[2].strip())
        found |= set(map(_registry_of, images))
        # A default counts for Docker Hub only where a variable is used, and that is found above.
        found |= set(map(_registry_of, _DEFAULT.findall(text))) - {DOCKER_HUB}
    return found - {""}


def named_among(registries: Collection[str], texts: Iterable[str]) -> set[str]:
    """Those that the texts name, whole or in pieces as in `$ACCOUNT.dkr.ecr.$REGION...`."""
    text = "\n".join(map(_plain, texts))
    words = set(re.findall(_HOST, text))
    named = words.intersection(registries)
    for name in set(re.findall(rf"(?:{_VARIABLE}|[a-z0-9.:-])+", text)):
        literals = re.split(_VARIABLE, name)
        if 1 < len(literals) <= _MAX_VARIABLES + 1:
            for registry in registries:
                piece = "|".join(re.escape(word) for word in words if word in registry)
                if piece and re.fullmatch(f"(?:{piece})".join(map(re.escape, literals)), registry):
                    named.add(registry)
    return named


def _plain(text: str) -> str:
    return re.sub(r"[\\`][ \t]*\r?\n", "", text.removeprefix("\ufeff")).lower()


def _registry_of(image: str) -> str:
    first, slash, _ = image.partition("/")
    if image in ("", "scratch") or image.startswith("template:") or image.isdigit():
        return ""
    if first in _HUB_NAMES or not slash or first.startswith("$"):
        return DOCKER_HUB
    if first != "localhost" and not {".", ":"} & set(first):
        return DOCKER_HUB
    return first if re.fullmatch(_HOST, first) else ""
