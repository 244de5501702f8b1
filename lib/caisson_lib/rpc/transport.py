"""How one service reaches the others and is reached: by sockets, and in a cluster by TLS too."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from pathlib import Path

import grpc
from google.protobuf.descriptor import ServiceDescriptor

from caisson_lib.base.errors import CaissonError
from caisson_lib.base.home import SOCKET
from caisson_lib.cluster.credentials import CredentialFolder
from caisson_lib.cluster.identity import Identity, Kind
from caisson_lib.cluster.permissions import MAY_FORWARD_CALLER
from caisson_lib.rpc.channels import ChannelTls
from caisson_lib.rpc.dial import dial
from caisson_lib.rpc.mtls_server import MtlsListener, PeerCheck
from caisson_lib.rpc.serve import serve
from caisson_lib.settings import Settings
from caisson_lib.settings.api import authority
from caisson_lib.settings.cluster import grpc_target


def worker_folder(settings: Settings) -> Path:
    """The vmm keeps it up to date, and netgw shares it."""
    return settings.home.state("identity")


def worker_address(name: str, address: str, default_port: int) -> str:
    """As `Transport.route_to_worker` takes it. Raises ValueError."""
    return f"{name}@{grpc_target(address, default_port)}"


class Transport:
    def __init__(self, settings: Settings, service: str) -> None:
        self.settings = settings
        self._service = service
        self.folder: CredentialFolder | None = None
        if settings.cluster.enabled:
            on_worker = service in ("vmm", "netgw")
            self.folder = CredentialFolder(worker_folder(settings)) if on_worker else self._own()

    def _own(self) -> CredentialFolder:
        fix = f"Set cluster.tls_dir to the folder `{self._service}` from `caisson cluster init`."
        if not (path := self.settings.cluster.tls_dir):
            raise SystemExit(fix)
        folder = CredentialFolder(path)
        try:
            kind = folder.current().info.identity.kind
        except CaissonError as error:
            raise SystemExit(f"{error.message} {fix}") from None
        if kind != self._service:
            raise SystemExit(f"The certificate in {path} is the {kind}'s. {fix}")
        return folder

    def dial(self, service: str) -> AbstractAsyncContextManager[grpc.aio.Channel]:
        """To the scheduler or the vault. Calls take turns among the replicas that answer."""
        if self.folder is None:
            return dial(self.settings.home.socket(service), service)
        tls = ChannelTls(self.folder.current, Identity(Kind(service)).host_name, replicated=True)
        return dial(self.settings.cluster.target(service), service, tls)

    def route_to_worker(self, address: str) -> tuple[str, str, ChannelTls | None]:
        """The arguments of `dial`."""
        if self.folder is None or address.startswith("unix:"):
            return address, "vmm", None
        name, _, target = address.partition("@")
        tls = ChannelTls(self.folder.current, Identity(Kind.WORKER, name).host_name)
        return target, f"vmm (worker {name})", tls

    @asynccontextmanager
    async def serve(
        self, servicers: Mapping[ServiceDescriptor, object], check_peer: PeerCheck | None = None
    ) -> AsyncIterator[None]:
        cluster, service, mtls = self.settings.cluster, self._service, None
        if self.folder:
            address = authority(cluster.host, cluster.port(service))
            mtls = MtlsListener(address, self.folder, check_peer, replicated=service != "vmm")
        home = self.settings.home
        async with AsyncExitStack() as stack:
            # gRPC does not tell a peer's uid, so each caller has a socket that only it can reach.
            for caller in MAY_FORWARD_CALLER:
                if (path := home.socket_folder(service, caller) / SOCKET).parent.exists():
                    await stack.enter_async_context(serve(f"unix:{path}", servicers, caller=caller))
                    path.chmod(0o666)
            await stack.enter_async_context(serve(home.listener(service), servicers, mtls=mtls))
            yield
