"""The certificates that guests are shown. The keys are made here, and never touch a disk."""

import asyncio
from collections import OrderedDict
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID
from OpenSSL import SSL

from caisson_lib.base import pki
from caisson_lib.base.errors import CaissonError
from caisson_lib.policy import Host
from caisson_netgw.io.tls import guest_context
from caisson_netgw.io.token_bucket import TokenBucket
from caisson_netgw.policy.refusal import limited, vault_unavailable
from caisson_netgw.vault_client import VaultClient
from caisson_proto.vault.v1.gateway_pb2 import IssueIntermediateRequest

_KEPT = 1024
_MAX_COMMON_NAME = 64


class Certificates:
    def __init__(self, vault: VaultClient) -> None:
        self._vault = vault
        self._issuer: _Issuer | None = None
        self._renewing = asyncio.Lock()
        self._contexts: OrderedDict[Host, SSL.Context] = OrderedDict()

    async def renew(self) -> "_Issuer":
        """Gets a new intermediate if half of the present one's life has passed."""
        async with self._renewing:
            if not self._issuer or datetime.now(UTC) > self._issuer.renew_at:
                key = ec.generate_private_key(ec.SECP256R1())
                public = key.public_key().public_bytes(
                    Encoding.DER, PublicFormat.SubjectPublicKeyInfo
                )
                issued = await self._vault.stub.IssueIntermediate(
                    IssueIntermediateRequest(worker_id=self._vault.worker_id, public_key=public)
                )
                self._issuer = _Issuer(key, x509.load_pem_x509_certificate(issued.certificate_pem))
                self._contexts.clear()
            return self._issuer

    async def context(self, host: Host, rate_limit: TokenBucket) -> SSL.Context:
        issuer = self._issuer
        if not issuer or datetime.now(UTC) > issuer.certificate.not_valid_after_utc:
            try:
                issuer = await self.renew()
            except CaissonError:
                raise vault_unavailable() from None
        if host not in self._contexts:
            if not rate_limit.take():
                raise limited("certificate-cap", "The sandbox asks for new TLS names too fast.")
            self._contexts[host] = issuer.context(host)
            if len(self._contexts) > _KEPT:
                self._contexts.popitem(last=False)
        self._contexts.move_to_end(host)
        return self._contexts[host]


class _Issuer:
    def __init__(self, key: ec.EllipticCurvePrivateKey, certificate: x509.Certificate) -> None:
        now = datetime.now(UTC)
        self.certificate = certificate
        self.renew_at = now + (certificate.not_valid_after_utc - now) / 2
        self._key = key
        self._leaf_key = ec.generate_private_key(ec.SECP256R1())

    def context(self, host: Host) -> SSL.Context:
        """Its certificate has the identifiers and usages that strict verifiers demand."""
        public = self._leaf_key.public_key()
        subject = [x509.NameAttribute(NameOID.ORGANIZATION_NAME, "Caisson gateway")]
        if len(host.text) <= _MAX_COMMON_NAME:
            subject.append(x509.NameAttribute(NameOID.COMMON_NAME, host.text))
        name = x509.DNSName(host.text) if host.address is None else x509.IPAddress(host.address)
        issuer = self.certificate.subject, self._key.public_key()
        start, end = datetime.now(UTC) - timedelta(days=1), self.certificate.not_valid_after_utc
        leaf = (
            pki.unsigned((x509.Name(subject), public), issuer, start, end)
            .add_extension(x509.SubjectAlternativeName([name]), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .sign(self._key, hashes.SHA256())
        )
        return guest_context(self._leaf_key, [leaf, self.certificate])
