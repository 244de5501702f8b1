"""The certificate authority that guests trust. Workers get intermediates, never its key."""

import secrets
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from caisson_lib.base import pki
from caisson_lib.base.errors import CaissonError, Reason

# Suspended guests hold the root for as long as they are kept.
ROOT_LIFETIME = timedelta(days=20 * 365)
INTERMEDIATE_LIFETIME = timedelta(days=7)
_CLOCK_SLACK = timedelta(days=1)
_PEM = serialization.Encoding.PEM


def new_ca() -> bytes:
    """A private key and its certificate, in PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    root = _name(f"Caisson root {secrets.token_hex(4)}"), key.public_key()
    certificate = _authority(root, root, ROOT_LIFETIME, depth=1).sign(key, hashes.SHA256())
    return pki.private_pem(key) + certificate.public_bytes(_PEM)


class CertificateAuthority:
    def __init__(self, pem: bytes) -> None:
        key = serialization.load_pem_private_key(pem, None)
        assert isinstance(key, ec.EllipticCurvePrivateKey)
        self._key = key
        self._root = x509.load_pem_x509_certificate(pem)
        self.root_pem = self._root.public_bytes(_PEM)

    def certify(self, public_key: bytes) -> x509.Certificate:
        try:
            key = serialization.load_der_public_key(public_key)
        except (ValueError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, ec.EllipticCurvePublicKey) or key.curve.name != "secp256r1":
            raise CaissonError(Reason.INVALID_ARGUMENT, "Send a P-256 public key, in DER.")
        # One name to a key: some clients look issuers up by name alone.
        name = _name(
            f"Caisson gateway {x509.SubjectKeyIdentifier.from_public_key(key).digest.hex()}"
        )
        issuer = self._root.subject, self._key.public_key()
        return (
            _authority((name, key), issuer, INTERMEDIATE_LIFETIME, depth=0)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .sign(self._key, hashes.SHA256())
        )


def _name(common_name: str) -> x509.Name:
    return x509.Name(
        [
            x509.NameAttribute(NameOID.ORGANIZATION_NAME, "Caisson"),
            x509.NameAttribute(NameOID.COMMON_NAME, common_name),
        ]
    )


def _authority(
    subject: pki.Party, issuer: pki.Party, lifetime: timedelta, *, depth: int
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return pki.unsigned(subject, issuer, now - _CLOCK_SLACK, now + lifetime, depth=depth)
