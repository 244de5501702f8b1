"""The logins that `docker login` and credential helpers hold, found as Docker's command line does.

Whatever is wrong with them is only a warning, since the image may be public.
"""

import base64
import json
import logging
import os
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from caisson._inputs.registry_names import DOCKER_HUB, image_registries, named_among
from caisson_proto.api.v1.build_pb2 import RegistryLogin

log = logging.getLogger("caisson")

# Time enough to unlock a keychain.
HELPER_SECONDS = 60
_HUB_KEY = "https://index.docker.io/v1/"
_IDENTITY_TOKEN = "<token>"
_NOT_FOUND = "credentials not found in native keychain"
# What the API takes.
_MAX_LOGINS, _MAX_USERNAME_BYTES, _MAX_PASSWORD_BYTES = 32, 1024, 16384


class _Unusable(Exception):
    """The message never holds a secret."""


def docker_logins(texts: Iterable[str]) -> list[RegistryLogin]:
    """Only for registries that the texts name: a Dockerfile, build arguments or an image's name."""
    texts, config = list(texts), _Config()
    wanted = image_registries(texts) | named_among(config.registries, texts)
    logins = []
    for registry in sorted(wanted):
        try:
            username, password = config.login(_HUB_KEY if registry == DOCKER_HUB else registry)
            if _size(username) > _MAX_USERNAME_BYTES or _size(password) > _MAX_PASSWORD_BYTES:
                raise _Unusable("it is too long")
        except _Unusable as error:
            log.warning("Not using Docker's login for %s: %s.", registry, error)
            continue
        if password:
            logins.append(RegistryLogin(registry=registry, username=username, password=password))
    for login in logins[_MAX_LOGINS:]:
        log.warning("Not using Docker's login for %s: a build takes only 32.", login.registry)
    return logins[:_MAX_LOGINS]


class _Config:
    def __init__(self) -> None:
        folder = os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker")
        path, content = Path(folder, "config.json"), b""
        try:
            content = path.read_bytes()
        except FileNotFoundError:
            pass
        except OSError as error:
            log.warning("Not using Docker's logins in %s: %s.", path, error.strerror)
        file = _document(content, str(path))
        variable = _document(os.environ.get("DOCKER_AUTH_CONFIG", ""), "$DOCKER_AUTH_CONFIG")
        self._overrides = _table(variable.get("auths"))
        self._auths = _table(file.get("auths"))
        self._helpers = _table(file.get("credhelpers"))
        self._store = file.get("credsstore")

    @property
    def registries(self) -> set[str]:
        """Other than Docker Hub."""
        keys = {*self._overrides, *self._auths, *self._helpers}
        return {_host_of(key) for key in keys} - {DOCKER_HUB, _host_of(_HUB_KEY)}

    def login(self, key: str) -> tuple[str, str]:
        if key in self._overrides:
            return _from_entry(self._overrides[key])
        if helper := self._helpers.get(key, self._store):
            return _from_helper(f"docker-credential-{helper}", key)
        urls = (entry for name, entry in self._auths.items() if _host_of(name) == key)
        return _from_entry(self._auths.get(key, next(urls, None)))


def _from_entry(entry: object) -> tuple[str, str]:
    fields = _fields(entry)
    if token := _text(fields, "identitytoken"):
        return _IDENTITY_TOKEN, token
    if not (auth := _text(fields, "auth")):
        return _text(fields, "username"), _text(fields, "password")
    try:
        pair = base64.b64decode("".join(auth.split()), validate=True).decode()
    except ValueError:
        pair = ""
    username, colon, password = pair.partition(":")
    if not username or not colon:
        raise _Unusable("its `auth` is not USER:PASSWORD in base64. Run `docker login` again")
    return username, password.strip("\0")


def _from_helper(program: str, key: str) -> tuple[str, str]:
    try:
        done = subprocess.run(
            [program, "get"], input=key.encode(), stdout=subprocess.PIPE, timeout=HELPER_SECONDS
        )
    except (OSError, ValueError):
        raise _Unusable(
            f"{program} cannot be run. Install it, or take it out of Docker's config.json"
        ) from None
    except subprocess.TimeoutExpired:
        raise _Unusable(f"{program} gave no answer in {HELPER_SECONDS} s") from None
    output = done.stdout.decode(errors="replace").strip()
    if done.returncode and output == _NOT_FOUND:
        return "", ""
    if done.returncode:
        # The protocol has errors on standard output. JSON there would be the login itself.
        said = "".join(filter(str.isprintable, output.partition("{")[0].replace("\n", " ")))[:300]
        raise _Unusable(
            f"{program} ended with status {done.returncode}: {said or 'no reason given'}"
        )
    try:
        fields = _fields(json.loads(output))
    except (ValueError, RecursionError):
        raise _Unusable(f"{program} did not answer in JSON") from None
    # Docker takes a secret without a user for an identity token.
    return _text(fields, "username") or _IDENTITY_TOKEN, _text(fields, "secret")


def _document(content: str | bytes, source: str) -> dict[str, Any]:
    try:
        return _fields(json.loads(content.strip() or "{}"))
    except (ValueError, RecursionError):
        log.warning("Not using Docker's logins in %s: it is not valid JSON.", source)
        return {}


def _host_of(key: str) -> str:
    return key.split("://")[-1].partition("/")[0].lower()


def _table(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _fields(value: object) -> dict[str, Any]:
    """Go reads JSON's field names in any case."""
    return {name.lower(): each for name, each in _table(value).items()}


def _text(fields: dict[str, Any], name: str) -> str:
    value = fields.get(name)
    return value.encode(errors="replace").decode() if isinstance(value, str) else ""


def _size(text: str) -> int:
    return len(text.encode())
