"""Serves the public services that work inside a sandbox, by passing each call to its agent."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any

from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor

from caisson_lib.errors import CaissonError, Reason
from caisson_lib.tracing import annotate
from caisson_proto.api.v1.code_pb2 import RunCodeRequest
from caisson_proto.api.v1.process_pb2 import StartProcessRequest
from caisson_vmm.channel import Channel
from caisson_vmm.machine import LOST, RUNNING
from caisson_vmm.machines import Machines, not_resident
from caisson_vmm.tidying import tidying


class Relay:
    def __init__(self, service: ServiceDescriptor, machines: Machines, clustered: bool) -> None:
        self._machines = machines
        self._clustered = clustered
        for method in service.methods:
            relay: Callable[..., Any] = self._call
            if method.server_streaming and method.client_streaming:
                relay = self._converse
            elif method.server_streaming:
                relay = self._stream
            elif method.client_streaming:
                relay = self._upload
            setattr(self, method.name, partial(relay, method))

    async def _call(self, method: MethodDescriptor, request: Any) -> Any:
        async with self._channel_for(request) as channel:
            return await channel.call(method, request)

    async def _stream(self, method: MethodDescriptor, request: Any) -> AsyncIterator[Any]:
        async with (
            self._channel_for(request) as channel,
            aclosing(channel.stream(method, request)) as responses,
        ):
            async for response in responses:
                yield response

    async def _converse(
        self, method: MethodDescriptor, requests: AsyncIterator[Any]
    ) -> AsyncIterator[Any]:
        if (first := await anext(requests, None)) is not None:
            async with (
                self._channel_for(first) as channel,
                aclosing(channel.converse(method, first, requests)) as responses,
            ):
                async for response in responses:
                    yield response

    async def _upload(self, method: MethodDescriptor, requests: AsyncIterator[Any]) -> Any:
        first = await anext(requests, None)
        if first is None:
            raise CaissonError(Reason.INVALID_ARGUMENT, "The upload has no message.")

        async def every_request() -> AsyncIterator[Any]:
            yield first
            async for request in requests:
                yield request

        async with self._channel_for(first) as channel:
            return await channel.upload(method, every_request())

    @asynccontextmanager
    async def _channel_for(self, request: Any) -> AsyncIterator[Channel]:
        machine = self._machines.find(request.sandbox_id)
        if machine and machine.state == LOST and not machine.removed and not self._clustered:
            raise machine.lost_error()
        # In a cluster, a lost sandbox may live on elsewhere, which only the scheduler knows.
        if not machine or machine.state == LOST or machine.removed or self._machines.frozen:
            raise not_resident(request.sandbox_id)
        if machine.state != RUNNING and not machine.waits_for_disk:
            raise not_resident(request.sandbox_id)
        annotate("sandbox_id", machine.id)
        starts_process = isinstance(request, StartProcessRequest)
        blueprint = machine.record.blueprint
        if starts_process:
            command = request.command
            command.env.update({**blueprint.env, **machine.record.env, **command.env})
            # Without it, an agent in a snapshot from before logs would wait for an absent reader.
            command.drop_unattended_output = True
            command.user = command.user or blueprint.user
            command.cwd = command.cwd or blueprint.workdir
        elif isinstance(request, RunCodeRequest):
            request.env.update({**blueprint.env, **machine.record.env, **request.env})
        elif "user" in request.DESCRIPTOR.fields_by_name:
            request.user = request.user or blueprint.user
        try:
            async with tidying(self._machines, machine, request):
                with machine.activity.call(starts_process):
                    yield await machine.agent.channel()
        except CaissonError as error:
            if error.reason == Reason.GUEST_FAULT and machine.state == LOST:
                raise machine.lost_error() from None
            raise
