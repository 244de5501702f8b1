"""NetworkService."""

from caisson_lib.base.tasks import Tasks
from caisson_netgw.broker.broker import Broker
from caisson_netgw.namespaces.registry import NetworkRegistry
from caisson_proto.netgw.v1 import network_pb2 as pb


class NetworkServicer:
    def __init__(self, registry: NetworkRegistry, tasks: Tasks, broker: Broker) -> None:
        self._registry = registry
        self._tasks = tasks
        self._broker = broker

    async def CreateNetwork(self, request: pb.CreateNetworkRequest) -> pb.CreateNetworkResponse:
        grant = request.grant if request.HasField("grant") else None
        network = await self._tasks.finish(
            self._registry.create(request.sandbox_id, grant, request.tap_owner)
        )
        return pb.CreateNetworkResponse(namespace_path=str(network.namespace.path))

    async def BindNetwork(self, request: pb.BindNetworkRequest) -> pb.BindNetworkResponse:
        await self._tasks.finish(self._registry.bind(request.sandbox_id, request.grant))
        return pb.BindNetworkResponse()

    async def HandOverNetwork(
        self, request: pb.HandOverNetworkRequest
    ) -> pb.HandOverNetworkResponse:
        await self._tasks.finish(self._registry.hand_over(request.sandbox_id, request.pid))
        return pb.HandOverNetworkResponse()

    async def MoveNetwork(self, request: pb.MoveNetworkRequest) -> pb.MoveNetworkResponse:
        await self._tasks.finish(
            self._registry.move(request.sandbox_id, request.new_id, request.closed)
        )
        return pb.MoveNetworkResponse()

    async def DeleteNetwork(self, request: pb.DeleteNetworkRequest) -> pb.DeleteNetworkResponse:
        await self._tasks.finish(self._registry.delete(request.sandbox_id))
        return pb.DeleteNetworkResponse()

    async def ListNetworks(self, request: pb.ListNetworksRequest) -> pb.ListNetworksResponse:
        await self._broker.read_activity()
        return pb.ListNetworksResponse(
            networks=[
                pb.Network(
                    sandbox_id=sandbox_id,
                    idle_seconds=network.server.idle_seconds,
                    namespace_path=str(network.namespace.path),
                )
                for sandbox_id, network in self._registry.networks.items()
            ]
        )

    async def GetTrust(self, request: pb.GetTrustRequest) -> pb.GetTrustResponse:
        return await self._broker.trust()

    async def ResolveHost(self, request: pb.ResolveHostRequest) -> pb.ResolveHostResponse:
        addresses = await self._broker.resolve(request.host, for_proxy=request.for_proxy)
        return pb.ResolveHostResponse(addresses=addresses)
