"""The vmm's side of one guest's agent: the connection, its health, and the vmm's own requests."""

import asyncio
import os
import socket
from collections.abc import Callable
from typing import Any

from google.protobuf.message import Message

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.guest_network import AGENT_PORT, GUEST_ADDRESS
from caisson_proto.guest.v1 import agent_pb2
from caisson_vmm.agent.channel.calls import Channel

_METHODS = agent_pb2.DESCRIPTOR.services_by_name["AgentService"].methods_by_name
_RETRY_SECONDS = 0.1


def _no_answer(seconds: float) -> CaissonError:
    return CaissonError(
        Reason.GUEST_FAULT,
        f"The sandbox has not answered for {seconds:.0f} s. Try again, roll it back, or delete it.",
    )


class AgentClient:
    def __init__(self, new_socket: Callable[[], socket.socket], timeout: float) -> None:
        self._new_socket = new_socket
        self._timeout = timeout
        self._channel: Channel | None = None
        self._connecting = asyncio.Lock()
        self._final: CaissonError | None = None

    async def channel(self, timeout: float | None = None) -> Channel:
        """The connection, made anew if the last one broke."""
        if self._channel and not self._channel.closed:
            return self._channel
        timeout = timeout or self._timeout
        try:
            async with asyncio.timeout(timeout), self._connecting:
                while not self._final:
                    if self._channel and not self._channel.closed:
                        return self._channel
                    self._channel = await self._connect()
                self.disconnect(self._final)
                raise self._final
        except TimeoutError:
            raise _no_answer(timeout) from None

    def disconnect(self, error: CaissonError) -> None:
        if self._channel:
            self._channel.close(error)

    def end(self, error: CaissonError) -> bool:
        """Fails calls under way, and all later ones, with this error. False if already ended."""
        if self._final:
            return False
        self._final = error
        self.disconnect(error)
        return True

    async def call(self, request: Message, timeout: float | None = None) -> Any:
        """Calls the AgentService method that takes this request."""
        timeout = timeout or self._timeout
        method = _METHODS[request.DESCRIPTOR.name.removesuffix("Request")]
        try:
            async with asyncio.timeout(timeout):
                return await (await self.channel(timeout)).call(method, request)
        except TimeoutError:
            raise _no_answer(timeout) from None

    async def refresh(self, hostname: str, new_network: bool = False) -> None:
        """Sets entropy, time and name, then lets frozen processes run."""
        await self.channel()  # First, so that the time is fresh when it is sent.
        request = agent_pb2.RefreshRequest(hostname=hostname, new_network=new_network)
        request.entropy = os.urandom(64)
        request.time.GetCurrentTime()
        await self.call(request)

    async def warm_up(self, for_base: bool = False) -> None:
        """Runs a first command, so that the guest's memory has what the next one reads."""
        await self.call(agent_pb2.PrimeRequest(for_base=for_base))

    async def ping(self) -> agent_pb2.PingResponse:
        await self.channel()
        request = agent_pb2.PingRequest()
        request.time.GetCurrentTime()
        answer: agent_pb2.PingResponse = await self.call(request)
        return answer

    async def _connect(self) -> Channel | None:
        connection = self._new_socket()
        try:
            # A booting guest drops SYNs, and the kernel's own retries back off too far.
            async with asyncio.timeout(2):
                await asyncio.get_running_loop().sock_connect(
                    connection, (GUEST_ADDRESS, AGENT_PORT)
                )
        except BaseException as error:
            connection.close()
            if not isinstance(error, OSError):
                raise
            await asyncio.sleep(_RETRY_SECONDS)
            return None
        return await Channel.open(connection)
