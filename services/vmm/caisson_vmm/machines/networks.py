"""The client of netgw, which gives each machine its network."""

from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from caisson_proto.netgw.v1.network_pb2_grpc import NetworkServiceAsyncStub

Networks: TypeAlias = "NetworkServiceAsyncStub"
