"""One of the worker's DNS servers, which dnspython reaches through the broker."""

import asyncio
from typing import TYPE_CHECKING, Any

import dns.exception
import dns.message
import dns.nameserver
import dns.query

from caisson_lib.base.errors import CaissonError
from caisson_proto.netgw.v1.broker_pb2 import AskResolverRequest

if TYPE_CHECKING:
    from caisson_proto.netgw.v1.broker_pb2_grpc import BrokerServiceAsyncStub


class BrokeredNameserver(dns.nameserver.Do53Nameserver):
    def __init__(self, broker: "BrokerServiceAsyncStub", index: int) -> None:
        super().__init__(f"resolver {index}")
        self._broker = broker
        self._index = index

    async def async_query(  # type: ignore[override]
        self, request: dns.message.QueryMessage, timeout: float, max_size: bool, **_: Any
    ) -> dns.message.Message:
        asked = AskResolverRequest(index=self._index, query=request.to_wire(), tcp=max_size)
        try:
            async with asyncio.timeout(timeout):
                wire = (await self._broker.AskResolver(asked)).answer
        except TimeoutError:
            raise dns.exception.Timeout from None
        except CaissonError as error:
            raise OSError(error.message) from None
        response = dns.message.from_wire(wire, raise_on_truncation=not max_size)
        if not request.is_response(response):
            raise dns.query.BadResponse
        return response
