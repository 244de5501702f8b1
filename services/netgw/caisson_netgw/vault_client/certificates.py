"""The certificates that a proxy shows its guests. The broker signs them."""

import asyncio
import time
from collections import OrderedDict
from typing import TYPE_CHECKING

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from cryptography.hazmat.primitives.serialization import load_der_private_key
from OpenSSL import SSL

from caisson_lib.base.errors import CaissonError
from caisson_lib.policy import Host
from caisson_netgw.io.tls import guest_context
from caisson_netgw.io.token_bucket import TokenBucket
from caisson_netgw.policy.refusal import limited, vault_unavailable
from caisson_proto.netgw.v1.broker_pb2 import SignCertificateRequest

if TYPE_CHECKING:
    from caisson_proto.netgw.v1.broker_pb2_grpc import BrokerServiceAsyncStub

_KEPT = 1024
_KEPT_SECONDS = 3600


class Certificates:
    def __init__(self, broker: "BrokerServiceAsyncStub") -> None:
        self._broker = broker
        self._contexts: OrderedDict[Host, tuple[float, SSL.Context]] = OrderedDict()
        self._signing: dict[Host, asyncio.Task[SSL.Context | None]] = {}

    async def context(self, host: Host, rate_limit: TokenBucket) -> SSL.Context:
        if (kept := self._contexts.get(host)) and time.time() < kept[0]:
            self._contexts.move_to_end(host)
            return kept[1]
        if host not in self._signing:
            if not rate_limit.take():
                raise limited("certificate-cap", "The sandbox asks for new TLS names too fast.")
            self._signing[host] = asyncio.create_task(self._sign(host))
        if not (context := await asyncio.shield(self._signing[host])):
            raise vault_unavailable()
        return context

    async def _sign(self, host: Host) -> SSL.Context | None:
        try:
            signed = await self._broker.SignCertificate(SignCertificateRequest(host=host.text))
        except CaissonError:
            return None
        finally:
            del self._signing[host]
        key = load_der_private_key(signed.private_key, None)
        assert isinstance(key, EllipticCurvePrivateKey)
        chain = [x509.load_der_x509_certificate(each) for each in signed.chain]
        until = min(time.time() + _KEPT_SECONDS, chain[0].not_valid_after_utc.timestamp())
        self._contexts[host] = until, (context := guest_context(key, chain))
        if len(self._contexts) > _KEPT:
            self._contexts.popitem(last=False)
        return context
