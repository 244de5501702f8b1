"""Signs the certificates that guests are shown. The keys are made here, and never touch a disk."""

import asyncio
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from caisson_lib.base import pki
from caisson_lib.policy import Host
from caisson_netgw.vault_client import VaultClient
from caisson_proto.vault.v1.gateway_pb2 import IssueIntermediateRequest

_MAX_COMMON_NAME = 64


class LeafKey:
    """Of all of one proxy's certificates."""

    def __init__(self) -> None:
        key = ec.generate_private_key(ec.SECP256R1())
        self.public = key.public_key()
        self.der = key.private_bytes(Encoding.DER, PrivateFormat.PKCS8, NoEncryption())


class _Intermediate(NamedTuple):
    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate
    renew_at: datetime


class Issuer:
    def __init__(self, vault: VaultClient) -> None:
        self._vault = vault
        self._held: _Intermediate | None = None
        self._renewing = asyncio.Lock()

    async def renew(self) -> _Intermediate:
        """Gets a new intermediate if half of the present one's life has passed."""
        async with self._renewing:
            if not self._held or datetime.now(UTC) > self._held.renew_at:
                key = ec.generate_private_key(ec.SECP256R1())
                public = key.public_key().public_bytes(
                    Encoding.DER, PublicFormat.SubjectPublicKeyInfo
                )
                issued = await self._vault.stub.IssueIntermediate(
                    IssueIntermediateRequest(worker_id=self._vault.worker_id, public_key=public)
                )
                certificate = x509.load_pem_x509_certificate(issued.certificate_pem)
                now = datetime.now(UTC)
                renew_at = now + (certificate.not_valid_after_utc - now) / 2
                self._held = _Intermediate(key, certificate, renew_at)
            return self._held

    async def chain(self, host: Host, key: LeafKey) -> list[bytes]:
        """Its leaf has the identifiers and usages that strict verifiers demand."""
        held = self._held
        if not held or datetime.now(UTC) > held.certificate.not_valid_after_utc:
            held = await self.renew()
        subject = [x509.NameAttribute(NameOID.ORGANIZATION_NAME, "Caisson gateway")]
        if len(host.text) <= _MAX_COMMON_NAME:
            subject.append(x509.NameAttribute(NameOID.COMMON_NAME, host.text))
        name = x509.DNSName(host.text) if host.address is None else x509.IPAddress(host.address)
        issuer = held.certificate.subject, held.key.public_key()
        start, end = datetime.now(UTC) - timedelta(days=1), held.certificate.not_valid_after_utc
        leaf = (
            pki.unsigned((x509.Name(subject), key.public), issuer, start, end)
            .add_extension(x509.SubjectAlternativeName([name]), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .sign(held.key, hashes.SHA256())
        )
        return [each.public_bytes(Encoding.DER) for each in (leaf, held.certificate)]
