"""Has the broker vet addresses and connect to them, since a proxy can open no socket."""

import asyncio
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.policy.hosts import Address
from caisson_netgw.io.fair_share import FairShare
from caisson_netgw.io.stream import Stream
from caisson_netgw.link.frame_socket import close_all
from caisson_netgw.policy.refusal import blocked, failed
from caisson_proto.netgw.v1.broker_pb2 import ConnectRequest, VetAddressesRequest

if TYPE_CHECKING:
    from caisson_proto.netgw.v1.broker_pb2_grpc import BrokerServiceAsyncStub


class Sockets:
    """Raises `Refusal` for a special address."""

    def __init__(self, broker: "BrokerServiceAsyncStub") -> None:
        self._broker = broker

    async def vet(self, addresses: Iterable[Address]) -> None:
        request = VetAddressesRequest(addresses=[address.packed for address in addresses])
        with _as_refusal():
            await self._broker.VetAddresses(request)

    async def open(self, address: Address | None, port: int, share: FairShare) -> Stream:
        """With no address, to the upstream proxy. Raises OSError."""
        request = ConnectRequest(address=address.packed if address else b"", port=port)
        call = asyncio.ensure_future(self._broker.Connect(request))
        try:
            with _as_refusal():
                opened = await call
        except asyncio.CancelledError:
            if not call.cancelled() and not call.exception():
                close_all(call.result().descriptors)
            raise
        if not opened.descriptors:
            raise ConnectionError(0, opened.failure)
        return Stream(socket.socket(fileno=opened.descriptors[0]), share, to_host=True)


@contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except CaissonError as error:
        if error.reason == Reason.POLICY_REFUSED:
            raise blocked("private-address", error.message) from None
        raise failed(error.message) from None
