"""A service's port for the other hosts: mutual TLS, and a check of each call's peer."""

import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import grpc
from google.protobuf.descriptor import MethodDescriptor

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.cluster.certificates import read_certificate
from caisson_lib.cluster.credentials import CredentialFolder, Credentials
from caisson_lib.cluster.identity import Identity, Kind
from caisson_lib.cluster.permissions import may_call
from caisson_lib.settings.key_pair import KeyPair

PeerCheck = Callable[[Identity], Awaitable[None]]
_SETTLE_SECONDS = 0.2


@dataclass(frozen=True)
class Peer:
    identity: Identity
    # The address that it calls from.
    host: str


# None for a call on the service's own socket, which only its owner can open.
PEER: ContextVar[Peer | None] = ContextVar("peer", default=None)


class CertificateReloader:
    """Gives gRPC a certificate only when it is new.

    gRPC asks at each connection. Given one, it frees the last, although another thread may be about
    to begin a handshake with that, and the process crashes (github.com/grpc/grpc/issues/36693).
    """

    def __init__(self, current: Callable[[], Credentials | KeyPair]) -> None:
        self._current = current
        self._given = current()
        self.first = self._configuration()

    def fetch(self) -> Any:
        if (current := self._current()) == self._given:
            return None
        self._given = current
        # gRPC accepts no connection meanwhile, so those just accepted can begin their handshakes.
        time.sleep(_SETTLE_SECONDS)
        return self._configuration()

    def _configuration(self) -> Any:
        pairs = [(self._given.key, self._given.certificate)]
        return grpc.ssl_server_certificate_configuration(pairs, self._given.authority)


@dataclass(frozen=True)
class MtlsListener:
    address: str
    folder: CredentialFolder
    # A further check, which raises.
    check_peer: PeerCheck | None = None
    # Whether clients should reconnect now and then, and so find the replicas that were added.
    replicated: bool = False

    def credentials(self) -> grpc.ServerCredentials:
        reloader = CertificateReloader(self.folder.current)
        return grpc.dynamic_ssl_server_credentials(
            reloader.first, reloader.fetch, require_client_authentication=True
        )

    async def authorize(
        self, method: MethodDescriptor, context: grpc.aio.ServicerContext[Any, Any]
    ) -> Peer | None:
        scheme, _, address = context.peer().partition(":")
        if scheme == "unix":
            return None
        try:
            (pem,) = context.auth_context()["x509_pem_cert"]
            info = read_certificate(pem)
        except (KeyError, ValueError):
            raise CaissonError(
                Reason.PERMISSION_DENIED, "The certificate is not that of a member of the cluster."
            ) from None
        identity = info.identity
        # TLS checks this only when a connection is made.
        if info.expires <= time.time():
            raise CaissonError(
                Reason.UNAVAILABLE, f"The certificate of {identity.host_name} has expired."
            )
        if not may_call(identity.kind, method.full_name):
            raise CaissonError(
                Reason.PERMISSION_DENIED, f"{identity.host_name} may not call {method.name}."
            )
        if self.check_peer:
            await self.check_peer(identity)
        return Peer(identity, unquote(address).rpartition(":")[0])


def check_own_name(request: object) -> None:
    """A worker's request may name no other worker."""
    if (peer := PEER.get()) and peer.identity.kind is Kind.WORKER:
        name = peer.identity.name
        if getattr(request, "worker_id", name) != name:
            raise CaissonError(
                Reason.PERMISSION_DENIED, f"Worker {name} may not speak for another worker."
            )


def peer_identity(kind: Kind) -> Identity:
    peer = PEER.get()
    if peer is None or peer.identity.kind is not kind:
        raise CaissonError(Reason.PERMISSION_DENIED, f"This call needs a {kind} certificate.")
    return peer.identity
