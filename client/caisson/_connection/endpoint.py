"""Finds the server and the key to use with it."""

import ipaddress
import json
import os
import socket
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from urllib.parse import urlsplit

from caisson.errors import InvalidArgumentError, UnauthenticatedError, UnavailableError

_DEFAULT_HOME = "/var/lib/caisson"
_DEFAULT_URL = "http://127.0.0.1:8470"


@dataclass(frozen=True)
class Endpoint:
    url: str
    api_key: str = field(repr=False)
    # The file of the only authorities to trust, in place of the usual ones.
    ca_cert: str = ""
    # The name that the certificate must have, in place of the URL's host.
    server_name: str = ""

    @property
    def has_tls(self) -> bool:
        return self.url.startswith("https:")

    @cached_property
    def is_local(self) -> bool:
        """Whether calls stay on this host. No name but localhost can be relied on for that."""
        host = urlsplit(self.url).hostname or ""
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            return host == "localhost"
        return address.is_loopback or address.is_unspecified or _is_own(address)

    @property
    def named_url(self) -> str:
        """For a client such as a browser, which verifies the URL's own host."""
        if not self.server_name:
            return self.url
        parts = urlsplit(self.url)
        host = f"[{self.server_name}]" if ":" in self.server_name else self.server_name
        return parts._replace(netloc=f"{host}:{parts.port}" if parts.port else host).geturl()

    def unreachable(self, cause: Exception) -> str:
        """What to say when no connection can be made. A timeout has no text of its own."""
        text = str(cause) or "timed out"
        fix = "Start it with `sudo caisson up --detach`, or check CAISSON_URL."
        if "mismatch, certificate is not valid for" in text:
            fix = "Put a name that its certificate has in CAISSON_URL or CAISSON_TLS_SERVER_NAME."
        elif "certificate has expired" in text:
            fix = "Renew the server's certificate."
        elif "CERTIFICATE_VERIFY_FAILED" in text:
            fix = "Name the authority that signed its certificate in CAISSON_CA_CERT."
        elif "WRONG_VERSION_NUMBER" in text or "record layer failure" in text:
            fix = "It speaks no TLS on that port. Check CAISSON_URL."
        return f"Cannot reach Caisson at {self.url} ({text}). {fix}"


def _is_own(address: ipaddress.IPv4Address | ipaddress.IPv6Address) -> bool:
    """Connecting a UDP socket sends nothing. It only finds the route."""
    family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((str(address), 9))
            return ipaddress.ip_address(probe.getsockname()[0]) == address
    except OSError:
        return False


def find_endpoint(
    url: str | None = None,
    api_key: str | None = None,
    ca_cert: str | os.PathLike[str] | None = None,
    allow_http: bool = False,
) -> Endpoint:
    """Arguments, then the environment, then the local installation.

    The installation's file is read only when no URL is given, so its key goes nowhere else.
    """
    usual_url = _variable("CAISSON_URL")
    url = (url or usual_url).strip()
    api_key = _variable("CAISSON_API_KEY") if api_key is None else api_key.strip()
    if not url:
        found = _local_installation(needs_key=not api_key)
    else:
        # The name belongs to CAISSON_URL. Another server has its own.
        name = _variable("CAISSON_TLS_SERVER_NAME") if url == usual_url else ""
        found = Endpoint(url, "", server_name=name.lower())
    url, api_key = _checked_url(found.url), api_key or found.api_key
    if not api_key:
        raise UnauthenticatedError(
            f"No API key was given for {url}. Set CAISSON_API_KEY; "
            "`caisson env` on the server prints it."
        )
    if not (api_key.isascii() and api_key.isprintable()):
        raise UnauthenticatedError("The API key holds characters that no key has. Copy it again.")
    if url.startswith("https:"):
        ca_cert = ca_cert or found.ca_cert or _variable("CAISSON_CA_CERT")
        return replace(found, url=url, api_key=api_key, ca_cert=os.path.expanduser(ca_cert))
    endpoint = Endpoint(url, api_key)
    allow_http = allow_http or _variable("CAISSON_ALLOW_HTTP").lower() in ("1", "true", "yes")
    if not (allow_http or endpoint.is_local):
        raise InvalidArgumentError(
            f"The API key would cross the network to {url} in the clear. Use https://, or set "
            "CAISSON_ALLOW_HTTP=1 if the network is encrypted by other means."
        )
    return endpoint


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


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


def _local_installation(*, needs_key: bool) -> Endpoint:
    path = Path(os.environ.get("CAISSON_HOME") or _DEFAULT_HOME).expanduser() / "client.json"
    try:
        record = json.loads(path.read_bytes())
        if record["version"] == 1:
            tls = (str(record.get(key, "")) for key in ("ca_cert", "server_name"))
            return Endpoint(str(record["url"]), str(record["api_key"]), *tls)
    except OSError as error:
        if not needs_key:
            return Endpoint(_DEFAULT_URL, "")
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
