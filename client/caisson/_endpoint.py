"""Finds the server and the key to use with it."""

import ipaddress
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from caisson.errors import InvalidArgumentError, UnauthenticatedError, UnavailableError

_DEFAULT_HOME = "/var/lib/caisson"
_DEFAULT_URL = "http://127.0.0.1:8470"


@dataclass(frozen=True)
class Endpoint:
    url: str
    api_key: str = field(repr=False)

    @property
    def is_loopback(self) -> bool:
        host = urlsplit(self.url).hostname or ""
        try:
            return ipaddress.ip_address(host).is_loopback
        except ValueError:
            return host == "localhost"

    def unreachable(self, cause: Exception) -> str:
        """What to say when no connection can be made. A timeout has no text of its own."""
        return (
            f"Cannot reach Caisson at {self.url} ({str(cause) or 'timed out'}). "
            "Start it with `sudo caisson up --detach`, or check CAISSON_URL."
        )


def find_endpoint(url: str | None = None, api_key: str | None = None) -> Endpoint:
    """Arguments, then the environment, then the local installation.

    The installation's file is read only when no URL is given, so its key goes nowhere else.
    """
    url = (url or os.environ.get("CAISSON_URL", "")).strip()
    api_key = (os.environ.get("CAISSON_API_KEY", "") if api_key is None else api_key).strip()
    if not url:
        url, local_key = _local_installation(needs_key=not api_key)
        api_key = api_key or local_key
    url = _checked_url(url)
    if not api_key:
        raise UnauthenticatedError(
            f"No API key was given for {url}. Set CAISSON_API_KEY; "
            "`caisson env` on the server prints it."
        )
    if not (api_key.isascii() and api_key.isprintable()):
        raise UnauthenticatedError("The API key holds characters that no key has. Copy it again.")
    return Endpoint(url, api_key)


def _checked_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or parts.query or parts.fragment or "@" in parts.netloc:
        raise InvalidArgumentError(
            f"The server's URL (CAISSON_URL) must look like {_DEFAULT_URL} or https://HOST."
        )
    return parts.geturl().rstrip("/")


def _local_installation(*, needs_key: bool) -> tuple[str, str]:
    path = Path(os.environ.get("CAISSON_HOME") or _DEFAULT_HOME).expanduser() / "client.json"
    try:
        record = json.loads(path.read_bytes())
        if record["version"] == 1:
            return str(record["url"]), str(record["api_key"])
    except OSError as error:
        if not needs_key:
            return _DEFAULT_URL, ""
        if isinstance(error, PermissionError):
            raise UnauthenticatedError(
                f"No API key was given, and {path} is not yours to read. "
                'Run `eval "$(sudo caisson env)"`, or set CAISSON_URL and CAISSON_API_KEY.'
            ) from None
        raise UnavailableError(
            f"Caisson was not found: there is no {path}. Start it with "
            "`sudo caisson up --detach`, or set CAISSON_URL and CAISSON_API_KEY."
        ) from None
    except (ValueError, KeyError, TypeError):
        pass
    raise InvalidArgumentError(
        f"{path} is damaged, or from a newer Caisson. `caisson up` writes it again."
    )
