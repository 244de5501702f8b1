"""One channel to each service that the api calls, and what the caches need to know of them."""

from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any, Self

import grpc

from caisson_api.model.contract import Rpc
from caisson_lib.rpc.dial import connects, is_connected
from caisson_lib.rpc.transport import Transport
from caisson_lib.rpc.worker_channels import WorkerChannels
from caisson_proto.scheduler.v1.fleet_pb2_grpc import FleetServiceStub
from caisson_proto.vault.v1.authentication_pb2_grpc import AuthenticationServiceStub

# A service counts as away if it takes longer than this to answer, or to take a connection.
ANSWER_SECONDS = 2.0
CONNECT_SECONDS = 0.25


class Backends:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._channels: dict[str, grpc.aio.Channel] = {}
        self.exits = AsyncExitStack()
        self.stale_seconds = transport.settings.api.stale_seconds

    async def __aenter__(self) -> Self:
        for peer in ("scheduler", "vault"):
            self._channels[peer] = await self.exits.enter_async_context(self._transport.dial(peer))
        self.workers = await self.exits.enter_async_context(WorkerChannels(self._transport))
        self.fleet = FleetServiceStub(self._channels["scheduler"])
        self.authentication = AuthenticationServiceStub(self._channels["vault"])
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.exits.aclose()

    def method(self, rpc: Rpc, address: str = "") -> Callable[..., Any]:
        """A callable as a generated stub would have. `address` picks a worker."""
        channel = self.workers.to(address) if rpc.backend == "vmm" else self._channels[rpc.backend]
        sends = "stream" if rpc.method.client_streaming else "unary"
        receives = "stream" if rpc.method.server_streaming else "unary"
        method: Callable[..., Any] = getattr(channel, f"{sends}_{receives}")(
            f"/{rpc.name}",
            request_serializer=rpc.request.SerializeToString,
            response_deserializer=rpc.response.FromString,
            _registered_method=True,
        )
        return method

    def patience(self, peer: str) -> float:
        return ANSWER_SECONDS if is_connected(self._channels[peer]) else CONNECT_SECONDS

    async def should_locate_anew(self, address: str) -> bool:
        """A worker that is out of reach cannot say that its sandboxes have gone elsewhere."""
        return (
            not address.startswith("unix:")
            and not await connects(self.workers.to(address), CONNECT_SECONDS)
            and is_connected(self._channels["scheduler"])
        )
