"""The cluster's certificate authority, and reading what it has signed. All of it is PEM."""

import secrets
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import lru_cache

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from caisson_lib.base.pki import private_pem
from caisson_lib.cluster.identity import Identity, Kind

_AUTHORITY_LIFETIME = timedelta(days=20 * 365)
CLOCK_SLACK = timedelta(minutes=5)
_PEM = serialization.Encoding.PEM
_SERVERS = (Kind.SCHEDULER, Kind.VAULT, Kind.WORKER)


@dataclass(frozen=True)
class CertificateInfo:
    identity: Identity
    issued: float
    expires: float


def new_key() -> bytes:
    return private_pem(ec.generate_private_key(ec.SECP256R1()))


def public_key_of(key: bytes) -> bytes:
    public = serialization.load_pem_private_key(key, None).public_key()
    return public.public_bytes(_PEM, serialization.PublicFormat.SubjectPublicKeyInfo)


def key_matches(certificate: bytes, key: bytes) -> bool:
    public = serialization.load_pem_private_key(key, None).public_key()
    return x509.load_pem_x509_certificate(certificate).public_key() == public


@lru_cache(4096)
def read_certificate(pem: bytes) -> CertificateInfo:
    """Checks no signature. Raises ValueError."""
    certificate = x509.load_pem_x509_certificate(pem)
    try:
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName)
    except x509.ExtensionNotFound:
        raise ValueError("the certificate has no name") from None
    (host_name,) = names.value.get_values_for_type(x509.DNSName)
    numbers = certificate.subject.get_attributes_for_oid(NameOID.SERIAL_NUMBER)
    return CertificateInfo(
        Identity.parse(host_name, int(numbers[0].value) if numbers else 0),
        (certificate.not_valid_before_utc + CLOCK_SLACK).timestamp(),
        certificate.not_valid_after_utc.timestamp(),
    )


class ClusterAuthority:
    def __init__(self, certificate: bytes, key: bytes) -> None:
        """Raises ValueError."""
        private = serialization.load_pem_private_key(key, None)
        if not isinstance(private, ec.EllipticCurvePrivateKey):
            raise ValueError("the authority's key is not on an elliptic curve")
        if not key_matches(certificate, key):
            raise ValueError("the authority's key is not that of its certificate")
        self.certificate, self.key = certificate, key
        self._private = private
        self._name = x509.load_pem_x509_certificate(certificate).subject

    @classmethod
    def new(cls) -> "ClusterAuthority":
        key = new_key()
        private = serialization.load_pem_private_key(key, None)
        assert isinstance(private, ec.EllipticCurvePrivateKey)
        label = f"Caisson cluster {secrets.token_hex(4)}"
        name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, label)])
        builder = _builder(name, private.public_key(), name, _AUTHORITY_LIFETIME)
        builder = builder.add_extension(x509.BasicConstraints(True, path_length=0), critical=True)
        return cls(builder.sign(private, hashes.SHA256()).public_bytes(_PEM), key)

    def certify(self, identity: Identity, public_key: bytes, lifetime: timedelta) -> bytes:
        """Raises ValueError unless the key is on P-256."""
        key = serialization.load_pem_public_key(public_key)
        if not isinstance(key, ec.EllipticCurvePublicKey) or key.curve.name != "secp256r1":
            raise ValueError("the key is not on P-256")
        subject = x509.Name(
            [
                x509.NameAttribute(NameOID.COMMON_NAME, identity.name or identity.kind),
                x509.NameAttribute(NameOID.SERIAL_NUMBER, str(identity.generation)),
            ]
        )
        uses = [ExtendedKeyUsageOID.CLIENT_AUTH]
        if identity.kind in _SERVERS:
            uses.append(ExtendedKeyUsageOID.SERVER_AUTH)
        return (
            _builder(subject, key, self._name, lifetime)
            .add_extension(x509.BasicConstraints(False, None), critical=True)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(identity.host_name)]), False)
            .sign(self._private, hashes.SHA256())
            .public_bytes(_PEM)
        )


def _builder(
    subject: x509.Name, key: ec.EllipticCurvePublicKey, issuer: x509.Name, lifetime: timedelta
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    serial = x509.random_serial_number()
    return x509.CertificateBuilder(issuer, subject, key, serial, now - CLOCK_SLACK, now + lifetime)
