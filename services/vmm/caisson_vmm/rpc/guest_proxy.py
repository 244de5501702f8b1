"""Serves the public services that work inside a sandbox, by passing each call to its agent."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any

from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.model import environment
from caisson_lib.observability.tracing import annotate
from caisson_proto.api.v1.code_pb2 import RunCodeRequest
from caisson_proto.api.v1.file_pb2 import WatchFilesRequest
from caisson_proto.api.v1.process_pb2 import (
    AttachProcessRequest,
    AttachProcessResponse,
    ReadLogRequest,
    StartProcessRequest,
    StartProcessResponse,
)
from caisson_proto.api.v1.tunnel_pb2 import OpenTunnelRequest
from caisson_vmm.agent.channel import Channel
from caisson_vmm.machines.activity import GuestCall
from caisson_vmm.machines.control import LOST, RUNNING
from caisson_vmm.machines.machine import Machine
from caisson_vmm.machines.manager import MachineManager
from caisson_vmm.model.errors import not_resident
from caisson_vmm.model.idle import CallKind, after_client
from caisson_vmm.rpc.disk_full_calls import allow_cleanup


def call_for(request: Any) -> GuestCall:
    if isinstance(request, StartProcessRequest) and not request.detach:
        return GuestCall(
            CallKind.INTERACTIVE if request.command.HasField("terminal") else CallKind.WAIT
        )
    if isinstance(request, AttachProcessRequest):
        return GuestCall(CallKind.WAIT, request.pid)
    follows_log = isinstance(request, ReadLogRequest) and request.follow
    is_passive = follows_log or isinstance(request, WatchFilesRequest | OpenTunnelRequest)
    return GuestCall(CallKind.PASSIVE if is_passive else CallKind.REQUEST)


def _suspend_error(call: GuestCall, error: CaissonError) -> CaissonError:
    """Callers repeat or take up again only what must finish, since that wakes the sandbox."""
    if not call.must_finish:
        return CaissonError(Reason.WRONG_STATE, error.message)
    if call.kind is CallKind.WAIT and call.begun:
        return CaissonError(Reason.NOT_RESIDENT, error.message)
    return error


def _ran_out_of_memory(response: Any) -> bool:
    is_event = isinstance(response, StartProcessResponse | AttachProcessResponse)
    return is_event and bool(response.event.exited.out_of_memory)


def _add_defaults(request: Any, machine: Machine) -> None:
    spec = machine.record.spec
    if isinstance(request, StartProcessRequest):
        command = request.command
        command.env.update({**spec.env, **machine.record.env, **command.env})
        # Without it, an agent in a snapshot from before logs would wait for an absent reader.
        command.drop_unattended_output = True
        command.user = command.user or spec.user
        command.cwd = command.cwd or spec.workdir
    elif isinstance(request, RunCodeRequest):
        request.env.update({**spec.env, **machine.record.env, **request.env})
        environment.check(request.env, "the sandbox and the cell", environment.MAX_CELL_BYTES)
    elif "user" in request.DESCRIPTOR.fields_by_name:
        request.user = request.user or spec.user


class GuestProxy:
    def __init__(
        self, service: ServiceDescriptor, machines: MachineManager, clustered: bool
    ) -> None:
        self._machines = machines
        self._clustered = clustered
        for method in service.methods:
            relay: Callable[..., Any] = self._call
            if method.server_streaming and method.client_streaming:
                relay = self._bidi
            elif method.server_streaming:
                relay = self._stream
            elif method.client_streaming:
                relay = self._upload
            setattr(self, method.name, partial(relay, method))

    async def _call(self, method: MethodDescriptor, request: Any) -> Any:
        async with self._calling(request) as (_, _, channel):
            return await channel.call(method, request)

    async def _stream(self, method: MethodDescriptor, request: Any) -> AsyncIterator[Any]:
        async with (
            self._calling(request) as (machine, call, channel),
            aclosing(channel.stream(method, request)) as responses,
        ):
            async for response in responses:
                call.begun = True
                # The sandbox may be deleted before its next ping, which counts the kills.
                if _ran_out_of_memory(response) and machine.monitor.ping_is_due(at_once=True):
                    await machine.monitor.ping()
                yield response

    async def _bidi(
        self, method: MethodDescriptor, requests: AsyncIterator[Any]
    ) -> AsyncIterator[Any]:
        if (first := await anext(requests, None)) is None:
            return
        async with self._calling(first) as (machine, call, channel):
            answered = False

            def sent(data: bytes) -> None:
                if data:
                    call.update(*after_client(answered, machine.control.paused))
                    machine.activity.touch()

            async def inwards() -> AsyncIterator[Any]:
                async for request in requests:
                    sent(request.data)
                    yield request

            sent(first.data)
            async with aclosing(channel.bidi(method, first, inwards())) as responses:
                async for response in responses:
                    if response.data:
                        answered = True
                        call.update(CallKind.PASSIVE)
                        machine.activity.touch()
                    yield response

    async def _upload(self, method: MethodDescriptor, requests: AsyncIterator[Any]) -> Any:
        first = await anext(requests, None)
        if first is None:
            raise CaissonError(Reason.INVALID_ARGUMENT, "The upload has no message.")

        async def every_request() -> AsyncIterator[Any]:
            yield first
            async for request in requests:
                yield request

        async with self._calling(first) as (_, _, channel):
            return await channel.upload(method, every_request())

    @asynccontextmanager
    async def _calling(self, request: Any) -> AsyncIterator[tuple[Machine, GuestCall, Channel]]:
        machine = self._machines.find(request.sandbox_id)
        if machine and machine.state == LOST and not machine.removed and not self._clustered:
            raise machine.process.lost_error()
        # In a cluster, a lost sandbox may live on elsewhere, which only the scheduler knows.
        if not machine or machine.state == LOST or machine.removed or self._machines.frozen:
            raise not_resident(request.sandbox_id)
        if machine.state != RUNNING and not machine.control.waits_for_disk:
            raise not_resident(request.sandbox_id)
        annotate("sandbox_id", machine.id)
        _add_defaults(request, machine)
        call = call_for(request)
        try:
            async with allow_cleanup(self._machines, machine, request):
                with machine.activity.during(call):
                    yield machine, call, await machine.agent.channel()
        except CaissonError as error:
            if error.reason == Reason.GUEST_FAULT and machine.state == LOST:
                raise machine.process.lost_error() from None
            if error.reason == Reason.UNAVAILABLE and machine.removed:
                raise _suspend_error(call, error) from None
            raise
