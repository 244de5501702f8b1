"""What every X.509 certificate for a TLS server, and for its authorities, has in common."""

from datetime import datetime

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

Party = tuple[x509.Name, ec.EllipticCurvePublicKey]


def private_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())


def unsigned(
    subject: Party, issuer: Party, start: datetime, end: datetime, *, depth: int | None = None
) -> x509.CertificateBuilder:
    """With `depth` it is an authority's, which may have that many more below it."""
    (name, key), (issuer_name, issuer_key), is_ca = subject, issuer, depth is not None
    # Signatures, and for an authority those of certificates and revocation lists.
    usage = x509.KeyUsage(True, False, False, False, False, is_ca, is_ca, False, False)
    issuer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key)
    return (
        x509.CertificateBuilder()
        .subject_name(name)
        .public_key(key)
        .issuer_name(issuer_name)
        .serial_number(x509.random_serial_number())
        .not_valid_before(start)
        .not_valid_after(end)
        .add_extension(x509.BasicConstraints(is_ca, depth), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
        .add_extension(issuer_id, critical=False)
    )
