"""What the gateway gets from the vault and gives to it."""

from typing import TYPE_CHECKING, NamedTuple

from caisson_lib.base.tasks import Tasks

if TYPE_CHECKING:
    from caisson_proto.vault.v1.gateway_pb2_grpc import GatewayServiceAsyncStub


class VaultClient(NamedTuple):
    stub: "GatewayServiceAsyncStub"
    worker_id: str
    tasks: Tasks
