"""A throwaway certificate authority, for origins that the gateway is to verify."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from caisson_lib.base import pki

_PEM = serialization.Encoding.PEM


class Authority:
    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._issuer = _name(name), self._key.public_key()
        root = pki.unsigned(self._issuer, self._issuer, *_validity(), depth=0)
        self.root = folder / f"{name}.pem"
        self.root.write_bytes(root.sign(self._key, hashes.SHA256()).public_bytes(_PEM))

    def issue(self, hosts: Sequence[str], *, expired: bool = False) -> Path:
        """Writes a key and its certificate to one file."""
        key = ec.generate_private_key(ec.SECP256R1())
        leaf = (
            pki.unsigned((_name(hosts[0]), key.public_key()), self._issuer, *_validity(expired))
            .add_extension(x509.SubjectAlternativeName(map(x509.DNSName, hosts)), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .sign(self._key, hashes.SHA256())
        )
        path = self._folder / f"{leaf.serial_number:x}.pem"
        path.write_bytes(pki.private_pem(key) + leaf.public_bytes(_PEM))
        return path


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _validity(expired: bool = False) -> tuple[datetime, datetime]:
    now = datetime.now(UTC) - timedelta(days=10 if expired else 0)
    return now - timedelta(days=1), now + timedelta(days=2)
