"""The TLS context for a host of `database_url`. It is made again when one of its files changes."""

import os
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache

from caisson_lib.database.url import SYSTEM, VERIFYING, UrlError

# Where libpq looks for a file that is not named.
USUAL_FILES = {
    "sslrootcert": "root.crt",
    "sslcrl": "root.crl",
    "sslcert": "postgresql.crt",
    "sslkey": "postgresql.key",
}
_FILES = (*USUAL_FILES, "sslcrldir")


def tls_context(sslmode: str, parameters: Mapping[str, str]) -> ssl.SSLContext:
    """It blocks, as the system's authorities are slow to load."""
    usual = {
        name: os.path.expanduser(f"~/.postgresql/{file}") for name, file in USUAL_FILES.items()
    }
    chosen = {name: path for name, path in usual.items() if os.path.exists(path)}
    chosen |= {name: value for name, value in parameters.items() if name.startswith("ssl")}
    stamps = []
    for name in _FILES:
        if chosen.get(name, SYSTEM) != SYSTEM:
            with _reading(name, chosen[name]):
                stamps.append(os.stat(chosen[name]).st_ctime_ns)
    return _context(sslmode, frozenset(chosen.items()), *stamps)


@contextmanager
def _reading(name: str, path: str) -> Iterator[None]:
    try:
        yield
    except ssl.SSLError:
        raise UrlError(
            f"Cannot use {path}, the database's {name}. It must be in PEM format, and a key must "
            "match its certificate, with sslpassword if it is encrypted."
        ) from None
    except OSError as error:
        raise UrlError(
            f"Cannot read {path}, the database's {name}: {error.strerror}. Give its whole path in "
            "database_url, and let this user read it."
        ) from None


@lru_cache(maxsize=8)
def _context(sslmode: str, items: frozenset[tuple[str, str]], *_stamps: int) -> ssl.SSLContext:
    given = dict(items)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["postgresql"])
    context.minimum_version = _version(given.get("ssl_min_protocol_version", "TLSv1.2"))
    context.maximum_version = _version(given.get("ssl_max_protocol_version", "TLSv1.3"))
    context.check_hostname = sslmode == "verify-full"
    if sslmode in VERIFYING:
        _trust(context, given)
    else:
        context.verify_mode = ssl.CERT_NONE
    if certificate := given.get("sslcert"):
        key = given.get("sslkey", certificate)
        with _reading("sslcert and sslkey", f"{certificate} or {key}"):
            context.load_cert_chain(certificate, key, lambda: given.get("sslpassword", ""))
    return context


def _version(name: str) -> ssl.TLSVersion:
    return ssl.TLSVersion[name.replace(".", "_")]


def _trust(context: ssl.SSLContext, given: Mapping[str, str]) -> None:
    if (root := given.get("sslrootcert", SYSTEM)) != SYSTEM:
        with _reading("sslrootcert", root):
            context.load_verify_locations(root)
    elif context.check_hostname:
        context.load_default_certs()
    else:
        raise UrlError(
            "sslmode=verify-ca needs the database's own authority. Add sslrootcert=FILE to "
            "database_url, or use verify-full."
        )
    revoked, folder = given.get("sslcrl"), given.get("sslcrldir")
    if revoked or folder:
        with _reading("sslcrl", str(revoked or folder)):
            context.load_verify_locations(revoked, folder)
        context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
