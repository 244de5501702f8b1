"""What a request to PyPI or npm asks for. Under a cutoff, one that is not known here is refused."""

import re
from enum import Enum, auto
from typing import NamedTuple
from urllib.parse import unquote

PYPI_INDEX, PYPI_FILES = "pypi.org", "files.pythonhosted.org"
# The hosts to which a profile's cutoff applies.
REGISTRIES = {
    "pypi": (PYPI_INDEX, PYPI_FILES),
    "npm": ("registry.npmjs.org", "registry.yarnpkg.com"),
}


class Resource(Enum):
    # It neither lists nor serves a release.
    OTHER = auto()
    PYPI_SIMPLE = auto()
    PYPI_JSON = auto()
    PYPI_FILE = auto()
    NPM_PACKAGE = auto()
    NPM_TAGS = auto()
    NPM_FILE = auto()


class RegistryRequest(NamedTuple):
    resource: Resource
    package: str = ""
    # For npm, this may be a tag.
    version: str = ""
    # The decoded path, as an index lists it.
    file: str = ""


_PROJECT = r"(?P<package>[A-Za-z0-9][A-Za-z0-9._-]{0,255})"
_NAME = r"[A-Za-z0-9_~!*'()-][A-Za-z0-9._~!*'()-]{0,213}"
_PACKAGE = rf"(?P<package>@{_NAME}/{_NAME}|(?!-/|-\Z){_NAME})"
_VERSION = r"(?P<version>[A-Za-z0-9][A-Za-z0-9._+!-]{0,255})"
_SEGMENT = r"[A-Za-z0-9_][A-Za-z0-9._+!~() -]{0,511}"
_NPM_SERVICES = r"/-/(ping|whoami|npm/v1/keys)"
_NPM_ATTESTATIONS = rf"/-/npm/v1/attestations/(@{_NAME}/)?{_NAME}@{_NAME}"


def _routes(*routes: tuple[str, str, Resource]) -> list[tuple[re.Pattern[str], Resource]]:
    return [(re.compile(f"{method} {path}"), resource) for method, path, resource in routes]


_ROUTES = {
    PYPI_INDEX: _routes(
        ("GET", r"/(simple/?)?", Resource.OTHER),
        ("GET", rf"/simple/{_PROJECT}/?", Resource.PYPI_SIMPLE),
        ("GET", rf"/pypi/{_PROJECT}(/{_VERSION})?/json/?", Resource.PYPI_JSON),
    ),
    PYPI_FILES: _routes(
        ("GET", rf"(?P<file>/packages(/{_SEGMENT}){{1,4}})", Resource.PYPI_FILE),
    ),
} | dict.fromkeys(
    REGISTRIES["npm"],
    _routes(
        ("GET", f"(/|{_NPM_SERVICES}|{_NPM_ATTESTATIONS})", Resource.OTHER),
        ("POST", r"/-/npm/v1/security(/[a-z]+){1,2}", Resource.OTHER),
        ("GET", rf"/-/package/{_PACKAGE}/dist-tags", Resource.NPM_TAGS),
        ("GET", rf"(?P<file>/{_PACKAGE}/-/{_SEGMENT}\.tgz)", Resource.NPM_FILE),
        ("GET", rf"/{_PACKAGE}(/{_VERSION})?/?", Resource.NPM_PACKAGE),
        # Publishing, where another rule allows it.
        ("PUT", f"/{_PACKAGE}", Resource.OTHER),
    ),
)


def registry_request(host: str, method: str, target: str) -> RegistryRequest | None:
    path, question_mark, _ = target.partition("?")
    line = f"{'GET' if method == 'HEAD' else method} {unquote(path)}"
    for route, resource in _ROUTES[host]:
        if match := route.fullmatch(line):
            parts = {name: value for name, value in match.groupdict().items() if value}
            if "file" in parts:
                if question_mark:
                    return None
                parts["file"] = parts["file"].removesuffix(".metadata")
            return RegistryRequest(resource, **parts)
    return None
