"""One channel to each service that the api calls."""

from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any, Self

import grpc

from caisson_api.core.contract import Rpc
from caisson_lib.cluster.member import Member
from caisson_lib.dial import is_connected
from caisson_proto.scheduler.v1.fleet_pb2_grpc import FleetServiceStub
from caisson_proto.vault.v1.authentication_pb2_grpc import AuthenticationServiceStub


class Backends:
    def __init__(self, member: Member) -> None:
        self._member = member
        self._exits = AsyncExitStack()
        self._channels: dict[str, grpc.aio.Channel] = {}
        self._methods: dict[tuple[Rpc, str], Callable[..., Any]] = {}

    async def __aenter__(self) -> Self:
        self.fleet = FleetServiceStub(await self._channel("scheduler"))
        self.authentication = AuthenticationServiceStub(await self._channel("vault"))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._exits.aclose()

    async def method(self, rpc: Rpc, address: str = "") -> Callable[..., Any]:
        """A callable as a generated stub would have. `address` picks a worker."""
        if (rpc, address) not in self._methods:
            channel: Any = await self._channel(rpc.backend, address)
            sends = "stream" if rpc.method.client_streaming else "unary"
            receives = "stream" if rpc.method.server_streaming else "unary"
            self._methods[rpc, address] = getattr(channel, f"{sends}_{receives}")(
                f"/{rpc.name}",
                request_serializer=rpc.request.SerializeToString,
                response_deserializer=rpc.response.FromString,
                _registered_method=True,
            )
        return self._methods[rpc, address]

    async def should_locate_anew(self, address: str) -> bool:
        """A worker that is out of reach cannot say that its sandboxes have gone elsewhere."""
        return (
            not address.startswith("unix:")
            and not is_connected(await self._channel("vmm", address))
            and is_connected(await self._channel("scheduler"))
        )

    async def _channel(self, peer: str, address: str = "") -> grpc.aio.Channel:
        key = address or peer
        if key not in self._channels:
            dialling = self._member.dial_worker(address) if address else self._member.dial(peer)
            self._channels[key] = await self._exits.enter_async_context(dialling)
        return self._channels[key]
