"""How every connection to the server is verified."""

import functools
import ssl

import httpx

from caisson._connection.endpoint import Endpoint
from caisson.errors import InvalidArgumentError


def tls_context(endpoint: Endpoint) -> ssl.SSLContext:
    return _context(endpoint.has_tls, endpoint.ca_cert)


def extensions(endpoint: Endpoint) -> dict[str, str]:
    """For each of httpx's requests."""
    return {"sni_hostname": endpoint.server_name} if endpoint.server_name else {}


@functools.cache
def _context(needed: bool, ca_cert: str) -> ssl.SSLContext:
    if not needed:
        # Loading the roots takes longer than creating a sandbox. Without them, nothing verifies.
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if not ca_cert:
            return httpx.create_ssl_context()
        context = ssl.create_default_context(cafile=ca_cert)
    except OSError as error:
        source = f"{ca_cert} (CAISSON_CA_CERT)" if ca_cert else "SSL_CERT_FILE"
        raise InvalidArgumentError(
            f"Cannot read certificates in PEM form from {source}: {error.strerror}."
        ) from None
    # What is named is trusted, even if it is no root.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context
