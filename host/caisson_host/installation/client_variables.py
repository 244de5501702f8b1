"""`caisson env`: the variables with which a shell's clients reach the api, and trust it.

The plain client loads this module too, on any system.
"""

import hashlib
import os
import re
import socket
import ssl
from pathlib import Path
from urllib.parse import urlsplit

import certifi
import click

from caisson._connection.endpoint import find_endpoint
from caisson_host.installation.client_file import ClientFile
from caisson_lib.base.files import write_atomically
from caisson_lib.base.home import Home

_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]*-----END CERTIFICATE-----")
_CONNECT_SECONDS = 2


def client_variables(home: Home) -> dict[str, str]:
    client = _find_client(home)
    variables = client.variables()
    if client.server_name and _answers(named := client.endpoint.named_url):
        # Then curl, too, can use it as it is.
        variables |= {"CAISSON_URL": named, "CAISSON_TLS_SERVER_NAME": ""}
    elif client.server_name:
        click.echo(
            f"Warning: nothing answers at {client.endpoint.named_url}. Caisson's own clients do "
            "without that name, but E2B's SDKs and browsers need it to lead to the api.",
            err=True,
        )
    try:
        return variables | (_trust(Path(client.ca_cert)) if client.ca_cert else {})
    except OSError as error:
        raise click.ClickException(f"Cannot copy the certificate authority: {error}.") from None


def _find_client(home: Home) -> ClientFile:
    try:
        client = ClientFile.read(home)
    except PermissionError:
        raise click.ClickException(f"Only root can read {home.path}. Run it with sudo.") from None
    given = (os.environ.get(name, "").strip() for name in ("CAISSON_URL", "CAISSON_API_KEY"))
    if client is None and all(given):
        found = find_endpoint()
        client = ClientFile(found.url, "", found.api_key, found.ca_cert, found.server_name)
    if client is None or not client.api_key:
        raise click.ClickException(
            f"Caisson is not set up in {home.path}. Run `caisson up`, or for a cluster set "
            "CAISSON_URL and CAISSON_API_KEY."
        )
    return client


def _answers(url: str) -> bool:
    parts = urlsplit(url)
    try:
        socket.create_connection((parts.hostname, parts.port or 443), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError):
        return False
    return True


def _trust(authority: Path) -> dict[str, str]:
    """E2B's SDKs take only these variables, of which SSL_CERT_FILE replaces the usual roots."""
    own = _certificates(authority)
    usual = _certificates(Path(ssl.get_default_verify_paths().cafile or certifi.where()))
    bundle = _publish(list(dict.fromkeys(usual + own)))
    return {
        "CAISSON_CA_CERT": _publish(own),
        "SSL_CERT_FILE": bundle,
        "NODE_EXTRA_CA_CERTS": bundle,
    }


def _certificates(path: Path) -> list[bytes]:
    """Without the key, which the same file may hold."""
    return _CERTIFICATE.findall(path.read_bytes())


def _publish(certificates: list[bytes]) -> str:
    """A copy that every user can read, since the shell that ran sudo cannot read the original."""
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    cache = os.environ.get("XDG_CACHE_HOME") or ("/var/cache" if is_root else "~/.cache")
    folder = Path(cache).expanduser() / "caisson-trust"
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o755)
    content = b"\n".join([*certificates, b""])
    path = folder / f"{hashlib.sha256(content).hexdigest()[:16]}.pem"
    write_atomically(path, content, durable=is_root)
    path.chmod(0o644)
    return str(path)
