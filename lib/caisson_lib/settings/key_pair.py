"""The api's certificate and key, checked, in a form that both of its TLS libraries take."""

import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.hazmat.primitives.serialization import Encoding

from caisson_lib.settings import SettingsError
from caisson_lib.settings.api import ApiSettings

_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]*-----END CERTIFICATE-----")


@dataclass(frozen=True)
class KeyPair:
    # The server's own, then the rest of its chain.
    certificate: bytes
    key: bytes = field(repr=False)
    # Clients show no certificate.
    authority: None = None

    @classmethod
    def parse(cls, certificate: bytes, key: bytes) -> Self:
        """Raises SettingsError for a pair that cannot be served."""
        chain = parse_certificates(certificate, "api.tls_cert")
        try:
            private = serialization.load_pem_private_key(key, None)
        except TypeError:
            raise SettingsError(
                "api.tls_key is encrypted. Remove its passphrase: `openssl pkey -in KEY -out NEW`."
            ) from None
        except (ValueError, UnsupportedAlgorithm):
            raise SettingsError("api.tls_key holds no whole private key in PEM form.") from None
        if not _belongs(private, chain[0]):
            raise SettingsError(
                "api.tls_key is not the key of the first certificate in api.tls_cert. "
                "The server's own goes first, then its chain."
            )
        plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        pair = cls(as_pem(chain), private.private_bytes(Encoding.PEM, *plain))
        try:
            pair.context()
        except ssl.SSLError as error:
            raise SettingsError(
                f"OpenSSL refuses api.tls_cert ({error.reason}). Have a new one issued."
            ) from None
        return pair

    @property
    def leaf(self) -> x509.Certificate:
        return x509.load_pem_x509_certificate(self.certificate)

    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.set_alpn_protocols(["http/1.1"])
        # `ssl` reads only from a path, and the real files may have changed since they were checked.
        with open(os.memfd_create("key-pair"), "wb") as file:
            file.write(self.certificate + self.key)
            file.flush()
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context


def _belongs(key: PrivateKeyTypes, certificate: x509.Certificate) -> bool:
    try:
        return key.public_key() == certificate.public_key()
    except (ValueError, UnsupportedAlgorithm):
        return False


def parse_certificates(pem: bytes, setting: str) -> list[x509.Certificate]:
    """Passes over a key in the same file."""
    blocks = _CERTIFICATE.findall(pem)
    last = pem.rpartition(b"-----END CERTIFICATE-----")[2]
    cut_short = last.lstrip().startswith(b"-") and b"-----END" not in last
    try:
        if blocks and not cut_short and len(blocks) == pem.count(b"-----BEGIN CERTIFICATE"):
            return [x509.load_pem_x509_certificate(block) for block in blocks]
    except (ValueError, x509.InvalidVersion):
        pass
    raise SettingsError(f"{setting} is not a whole file of certificates in PEM form.")


def as_pem(certificates: list[x509.Certificate]) -> bytes:
    return b"".join(each.public_bytes(Encoding.PEM) for each in certificates)


def read_files(api: ApiSettings) -> tuple[bytes, bytes]:
    assert api.tls_cert and api.tls_key
    return read_file(api.tls_cert, "api.tls_cert"), read_file(api.tls_key, "api.tls_key")


def read_file(path: Path, setting: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise SettingsError(f"Cannot read {setting}, {path}: {error.strerror}.") from None


def key_pair_to_serve(api: ApiSettings) -> KeyPair | None:
    """None without TLS. Raises SettingsError if the api must not start."""
    if api.exposure:
        raise SettingsError(api.exposure)
    return KeyPair.parse(*read_files(api)) if api.tls_cert else None
