"""Reads the options and the value that an admin gives for each kind of secret.

No error repeats what was given, since a credential may have been put in the wrong place.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.policy import PolicyError, SecretBinding, parse_authority
from caisson_proto.api.v1.secret_pb2 import Binding
from caisson_vault.model import credentials
from caisson_vault.model.credentials import Credential
from caisson_vault.model.secrets import MAX_VALUE_BYTES, parse_value

_GOOGLE_TOKEN_URL = "https://oauth2.googleapis.com/token"
_LINE = re.compile(r"(?:export +)?(\w+)[ \t]*=(.*)")
_WORD = re.compile(r"[!-~]+")
# That of 8192 bits. A larger key takes seconds to check.
_MAX_PEM = 7000
# What each option may be, and an example.
_OPTIONS = {
    "api_url": (r"(?i:https)://[!-~]+", "https://github.example.com/api/v3"),
    "app_id": (r"[\w.]+", "12345"),
    "audience": (r"[ -~]+", "https://api.example.com"),
    "client_auth": (r"(?i:basic|post)", "basic or post"),
    "client_id": (r"[ -~]+", "my-client"),
    "installation_id": (r"[0-9]+", "67890"),
    "permissions": (r"(?i:\w+ *[:=] *(read|write|admin)([ ,]+|\Z))+", "contents:read,issues:write"),
    "repositories": (r"[\w., -]+", "shop,docs (with no owner)"),
    "resource": (r"[ -~]+", "https://api.example.com"),
    "scope": (r"[ -~]+", "'read write'"),
    "services": (r"[\w, -]+", "s3,bedrock"),
    "subject": (r"[!-~]+", "someone@example.com"),
    "token_url": (r"(?i:https)://[!-~]+", "https://login.example.com/oauth/token"),
}


def _bad(message: str) -> CaissonError:
    return CaissonError(Reason.INVALID_ARGUMENT, message)


def _plain_name(name: str) -> str:
    """One spelling for `AccessKeyId`, `aws_access_key_id` and the like."""
    return name.lower().replace("_", "").removeprefix("aws")


def _document(text: str) -> dict[str, str]:
    """A JSON object, or lines of NAME=VALUE."""
    if text.startswith("{"):
        try:
            found = json.loads(text)
        except (ValueError, RecursionError):
            raise _bad("The value starts as JSON does, and is not valid JSON.") from None
        # As `aws sts assume-role` prints it.
        inner = found.get("Credentials")
        pairs = list((inner if isinstance(inner, dict) else found).items())
    else:
        lines = filter(None, (_LINE.fullmatch(line.strip()) for line in text.splitlines()))
        pairs = [(line[1], line[2].strip().strip("\"'")) for line in lines]
    fields: dict[str, str] = {}
    for name, value in pairs:
        if isinstance(value, str) and fields.setdefault(_plain_name(name), value) != value:
            raise _bad("The value gives one field twice. Give a single credential.")
    return {name: value.strip() for name, value in fields.items()}


def _pick(text: str, needed: list[str], optional: list[str]) -> dict[str, str]:
    found = _document(text)
    fields = {name: found[key] for name in needed + optional if found.get(key := _plain_name(name))}
    if missing := [name for name in needed if name not in fields]:
        raise _bad(
            f"The value has no {missing[0]}. Give JSON, or lines of NAME=VALUE, with "
            f"{' and '.join(needed)}."
        )
    for name, value in fields.items():
        if name != "private_key" and not (value.isascii() and value.isprintable()):
            raise _bad(f"The value's {name} is not one line of ASCII.")
    return fields


def _aws(text: str) -> dict[str, str]:
    fields = _pick(text, ["access_key_id", "secret_access_key"], ["session_token"])
    if not _WORD.fullmatch(key_id := fields["access_key_id"]) or {"/", ","} & set(key_id):
        raise _bad("The value's access_key_id has a space, slash or comma. Give only the id.")
    return fields


def _oauth_client(text: str) -> dict[str, str]:
    if text.startswith("{") or "clientsecret" in _document(text):
        return _pick(text, ["client_secret"], [])
    return {"client_secret": parse_value(text).decode()}


def _oauth_refresh(text: str) -> dict[str, str]:
    if text.startswith("{") or "refreshtoken" in _document(text):
        return _pick(text, ["refresh_token"], ["client_secret"])
    return {"refresh_token": parse_value(text).decode()}


def _github_app(text: str) -> dict[str, str]:
    rsa_key(text)
    return {"private_key": text}


def _google(text: str) -> dict[str, str]:
    if not text.startswith("{"):
        raise _bad("The value must be the JSON key file of a service account.")
    fields = _pick(text, ["client_email", "private_key"], ["private_key_id", "token_uri"])
    rsa_key(fields["private_key"])
    _check_url("token_uri", fields.setdefault("token_uri", _GOOGLE_TOKEN_URL))
    return fields


def rsa_key(pem: str) -> RSAPrivateKey:
    lines = "\n".join(filter(None, map(str.strip, pem.splitlines())))
    try:
        key = load_pem_private_key(lines.encode(), None) if len(lines) <= _MAX_PEM else None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, RSAPrivateKey) or key.key_size < 2048:
        raise _bad("The private key must be RSA, of 2048 to 8192 bits, in PEM with no passphrase.")
    return key


class _Kind(NamedTuple):
    read: Callable[[str], dict[str, str]]
    needed: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()


_OAUTH_OPTIONS = ("token_url", "client_id"), ("scope", "audience", "resource", "client_auth")
_KINDS = {
    credentials.AWS: _Kind(_aws, optional=("services",)),
    credentials.OAUTH_CLIENT: _Kind(_oauth_client, *_OAUTH_OPTIONS),
    credentials.OAUTH_REFRESH: _Kind(_oauth_refresh, *_OAUTH_OPTIONS),
    credentials.GITHUB_APP: _Kind(
        _github_app, ("app_id", "installation_id"), ("repositories", "permissions", "api_url")
    ),
    credentials.GOOGLE: _Kind(_google, ("scope",), ("subject",)),
}


def _check_url(name: str, url: str) -> None:
    try:
        parts = urlsplit(url)
        parse_authority(parts.netloc, 443)
        usable = parts.scheme == "https" and "#" not in url and _WORD.fullmatch(url)
    except (ValueError, PolicyError):
        usable = False
    if not usable:
        raise _bad(f"The {name} must be an https:// URL with no login and no '#'.")


def _options(kind: str, given: Mapping[str, str]) -> dict[str, str]:
    _, needed, optional = _KINDS[kind]
    options = {name.strip().lower().replace("-", "_"): text.strip() for name, text in given.items()}
    if not options.keys() <= {*needed, *optional}:
        raise _bad(f"The kind {kind} takes only the options {', '.join(needed + optional)}.")
    for name in (*needed, *options):
        pattern, example = _OPTIONS[name]
        text = options.get(name, "")
        if len(text) > 4096 or not re.fullmatch(pattern, text, re.ASCII):
            raise _bad(f"The kind {kind} needs its option {name} to be such as {example}.")
        if name.endswith("_url"):
            _check_url(name, text)
    return options


def parse_binding(given: Binding) -> Binding:
    """In its one spelling."""
    binding = SecretBinding(given).to_proto()
    if not binding.kind:
        if binding.options:
            raise _bad(f"Only a secret with a kind has options. Choose {', '.join(_KINDS)}.")
        return binding
    if binding.kind not in _KINDS:
        raise _bad(f"That is not a kind of secret. Leave it out, or choose {', '.join(_KINDS)}.")
    if binding.kind == credentials.AWS and (binding.header or binding.in_query or binding.in_path):
        raise _bad("An AWS key signs requests and is never sent. Name no header, query or path.")
    options = _options(binding.kind, binding.options)
    binding.options.clear()
    binding.options.update(options)
    return binding


def parse_stored_value(binding: Binding, text: str) -> bytes:
    """What to encrypt. It is slow for a private key."""
    if not binding.kind:
        return parse_value(text)
    if len(text.encode()) > MAX_VALUE_BYTES:
        raise _bad(f"The value is longer than {MAX_VALUE_BYTES} bytes. Give only the credential.")
    return Credential(_KINDS[binding.kind].read(text.removeprefix("\ufeff").strip())).encode()
