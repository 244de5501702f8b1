"""Whether keys are kept off the network, and whether clients can verify the api."""

import socket
from collections.abc import Iterator
from datetime import UTC, datetime
from urllib.parse import urlsplit

from cryptography import x509

from caisson._connection.tls import tls_context
from caisson.errors import CaissonError
from caisson_host.installation.client_file import ClientFile
from caisson_host.model.certificate_names import covers_names_below, names_in
from caisson_host.model.findings import Finding, check
from caisson_lib.settings import SettingsError
from caisson_lib.settings.api import ApiSettings
from caisson_lib.settings.key_pair import KeyPair, key_pair_to_serve, parse_certificates, read_file

# Renewal is usually due with a third of the lifetime left.
_OVERDUE_SHARE = 1 / 10
_TIMEOUT_SECONDS = 30


def checked_key_pair(api: ApiSettings) -> KeyPair | None:
    """Raises SettingsError for anything that should stop a start."""
    if api.tls_ca:
        parse_certificates(read_file(api.tls_ca, "api.tls_ca"), "api.tls_ca")
    return key_pair_to_serve(api)


def tls_findings(api: ApiSettings, running: ClientFile | None = None) -> Iterator[Finding]:
    try:
        pair = checked_key_pair(api)
    except SettingsError as error:
        yield Finding("tls", "failed", "the api cannot start with these settings", str(error))
        return
    if pair:
        yield certificate_finding(pair.leaf, datetime.now(UTC))
        if running:
            yield _handshake(running)
    else:
        reason = "a proxy ends it" if api.behind_tls_proxy else "the api is on loopback"
        yield Finding("tls", "ok", f"off, since {reason}")
    yield from _ports(api, pair)


def certificate_finding(leaf: x509.Certificate, now: datetime) -> Finding:
    begins, ends = leaf.not_valid_before_utc, leaf.not_valid_after_utc
    renew = "Renew api.tls_cert; the api takes the new one by itself."
    if now >= ends:
        return Finding("tls", "failed", f"the certificate expired on {ends:%F}", renew)
    if now < begins:
        problem = f"the certificate is not valid until {begins:%F %R} UTC"
        return Finding("tls", "failed", problem, "Check this host's clock.")
    if ends - now < (ends - begins) * _OVERDUE_SHARE:
        return Finding("tls", "warning", f"the certificate expires on {ends:%F}", renew)
    if not (names := names_in(leaf)):
        fix = "Browsers and E2B's SDKs refuse it. Have one issued that lists the api's name."
        return Finding("tls", "warning", "the certificate has no subjectAltName", fix)
    return Finding("tls", "ok", f"for {', '.join(names)}, until {ends:%F}")


def _handshake(client: ClientFile) -> Finding:
    """As this host's clients do it."""
    url, problem = urlsplit(client.url), ""
    name = client.server_name or url.hostname
    try:
        with socket.create_connection((url.hostname, url.port or 443), _TIMEOUT_SECONDS) as plain:
            tls_context(client.endpoint).wrap_socket(plain, server_hostname=name).close()
    except (OSError, CaissonError) as error:
        problem = getattr(error, "verify_message", None) or str(error)
    return check(
        "tls clients",
        not problem,
        f"verify the api as {name}",
        f"cannot verify the api as {name} ({problem})",
        "Put the whole chain in api.tls_cert, and a private authority in api.tls_ca. "
        "If the certificate's names have changed, run `caisson up`.",
    )


def _ports(api: ApiSettings, pair: KeyPair | None) -> Iterator[Finding]:
    domain = str(api.ingress.hostname)
    fix = "Set api.ingress_url to https://DOMAIN, and have *.DOMAIN in the certificate."
    # With a proxy, the certificate that browsers see is the proxy's.
    if pair and not api.behind_tls_proxy and not covers_names_below(names_in(pair.leaf), domain):
        problem = f"browsers will refuse the certificate for sandboxes' ports, below {domain}"
        yield Finding("tls for ports", "warning", problem, fix)
    elif api.ingress.scheme == "http" and domain.rpartition(".")[2] != "localhost":
        problem = f"links to sandboxes' ports, below {domain}, cross the network in the clear"
        yield Finding("tls for ports", "warning", problem, fix)
