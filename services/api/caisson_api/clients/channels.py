"""Calls over a channel to another service, and when that service counts as down."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import grpc

from caisson_api.model.rpcs import Rpc
from caisson_lib.rpc.dial import is_connected

if TYPE_CHECKING:
    from caisson_proto.scheduler.v1.fleet_pb2_grpc import FleetServiceAsyncStub
    from caisson_proto.vault.v1.authentication_pb2_grpc import AuthenticationServiceAsyncStub

FleetStub: TypeAlias = "FleetServiceAsyncStub"
AuthenticationStub: TypeAlias = "AuthenticationServiceAsyncStub"

# A service counts as down if it takes longer than this to answer, or to take a connection.
ANSWER_SECONDS = 2.0
CONNECT_SECONDS = 0.25


def outage_timeout(channel: grpc.aio.Channel) -> float:
    return ANSWER_SECONDS if is_connected(channel) else CONNECT_SECONDS


def stub_method(channel: grpc.aio.Channel, rpc: Rpc) -> Callable[..., Any]:
    """A callable as a generated stub would have."""
    sends = "stream" if rpc.method.client_streaming else "unary"
    receives = "stream" if rpc.method.server_streaming else "unary"
    method: Callable[..., Any] = getattr(channel, f"{sends}_{receives}")(
        f"/{rpc.name}",
        request_serializer=rpc.request.SerializeToString,
        response_deserializer=rpc.response.FromString,
        _registered_method=True,
    )
    return method
