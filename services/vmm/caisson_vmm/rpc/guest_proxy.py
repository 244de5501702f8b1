"""Serves the public services that work inside a sandbox, by passing each call to its agent."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.model import environment
from caisson_lib.observability.tracing import annotate
from caisson_proto.api.v1 import file_pb2, process_pb2
from caisson_proto.api.v1.code_pb2 import RunCodeRequest
from caisson_proto.api.v1.tunnel_pb2 import OpenTunnelRequest
from caisson_vmm.agent.channel.calls import Channel
from caisson_vmm.machines.activity import GuestCall
from caisson_vmm.machines.control import LOST, PAUSED, RUNNING
from caisson_vmm.machines.machine import Machine
from caisson_vmm.machines.manager import MachineManager
from caisson_vmm.model.errors import not_resident, waiting_for_disk
from caisson_vmm.model.idle import CallKind, after_client

# What a sandbox takes while it waits for disk space: the calls that can free some.
_CLEANUP_REQUESTS = (
    file_pb2.ListFilesRequest,
    file_pb2.StatFileRequest,
    file_pb2.RemoveFileRequest,
    process_pb2.ListProcessesRequest,
    # A deleted file keeps its space while a process has it open.
    process_pb2.SignalProcessRequest,
)
_CLEANUP_SECONDS = 60
_HELD_POLL_SECONDS = 0.05


def call_for(request: Any) -> GuestCall:
    if isinstance(request, process_pb2.StartProcessRequest) and not request.detach:
        terminal = request.command.HasField("terminal")
        return GuestCall(CallKind.INTERACTIVE if terminal else CallKind.WAIT)
    if isinstance(request, process_pb2.AttachProcessRequest):
        return GuestCall(CallKind.WAIT, request.pid)
    follows_log = isinstance(request, process_pb2.ReadLogRequest) and request.follow
    passive = follows_log or isinstance(request, file_pb2.WatchFilesRequest | OpenTunnelRequest)
    return GuestCall(CallKind.PASSIVE if passive else CallKind.REQUEST)


def _suspend_error(call: GuestCall, error: CaissonError) -> CaissonError:
    """Callers repeat or resume only what must finish, since that wakes the sandbox."""
    if not call.must_finish:
        return CaissonError(Reason.WRONG_STATE, error.message)
    if call.kind is CallKind.WAIT and call.begun:
        return CaissonError(Reason.NOT_RESIDENT, error.message)
    return error


def _is_held(machine: Machine) -> bool:
    held = machine.control.held_since is not None
    return held and machine.state == RUNNING and not machine.removed


def _ran_out_of_memory(response: Any) -> bool:
    events = process_pb2.StartProcessResponse | process_pb2.AttachProcessResponse
    return isinstance(response, events) and bool(response.event.exited.out_of_memory)


def _add_defaults(request: Any, machine: Machine) -> None:
    spec = machine.record.spec
    if isinstance(request, process_pb2.StartProcessRequest):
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


@dataclass(eq=False)
class GuestProxy:
    service: ServiceDescriptor
    machines: MachineManager
    clustered: bool

    def __post_init__(self) -> None:
        for method in self.service.methods:
            unary_reply = self._upload if method.client_streaming else self._call
            streamed_reply = self._bidi if method.client_streaming else self._stream
            forward: Any = streamed_reply if method.server_streaming else unary_reply
            setattr(self, method.name, partial(forward, method))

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
        async with self._calling(first) as (_, _, channel):
            return await channel.upload(method, first, requests)

    @asynccontextmanager
    async def _calling(self, request: Any) -> AsyncIterator[tuple[Machine, GuestCall, Channel]]:
        machine = self.machines.find(request.sandbox_id)
        # Not yet sent, so that the call can follow a sandbox that is suspended meanwhile.
        while machine and _is_held(machine):  # noqa: ASYNC110
            await asyncio.sleep(_HELD_POLL_SECONDS)
        if machine and machine.state == LOST and not machine.removed and not self.clustered:
            raise machine.process.lost_error()
        # In a cluster, a lost sandbox may live on elsewhere, which only the scheduler knows.
        if not machine or machine.state == LOST or machine.removed or self.machines.frozen:
            raise not_resident(request.sandbox_id)
        if machine.state != RUNNING and not machine.control.waits_for_disk:
            raise not_resident(request.sandbox_id)
        annotate("sandbox_id", machine.id)
        _add_defaults(request, machine)
        call = call_for(request)
        try:
            async with self._allow_cleanup(machine, request):
                with machine.activity.during(call):
                    yield machine, call, await machine.agent.channel()
        except CaissonError as error:
            if error.reason == Reason.GUEST_FAULT and machine.state == LOST:
                raise machine.process.lost_error() from None
            if error.reason == Reason.GUEST_FAULT:
                machine.process.require_store()
            if error.reason == Reason.UNAVAILABLE and machine.removed:
                raise _suspend_error(call, error) from None
            raise

    @asynccontextmanager
    async def _allow_cleanup(self, machine: Machine, request: Any) -> AsyncIterator[None]:
        """Has the machine's agent answer during the block, if it waits for disk space."""
        if not machine.control.waits_for_disk:
            yield
            return
        if not isinstance(request, _CLEANUP_REQUESTS):
            raise waiting_for_disk(machine.id)
        ready, done = asyncio.get_running_loop().create_future(), asyncio.Event()

        # A task of its own, so that a caller that stops reading cannot keep the machine's lock.
        async def serve() -> None:
            async with self.machines.lock(machine.id):
                if not machine.control.waits_for_disk or machine.state != PAUSED or machine.removed:
                    raise not_resident(machine.id)
                async with machine.control.agent_only():
                    ready.set_result(None)
                    try:
                        await asyncio.wait_for(done.wait(), _CLEANUP_SECONDS)
                    except TimeoutError:
                        machine.agent.disconnect(waiting_for_disk(machine.id))

        serving = asyncio.create_task(serve())
        try:
            await asyncio.wait([ready, serving], return_when=asyncio.FIRST_COMPLETED)
            if serving.done():
                serving.result()
            yield
        finally:
            done.set()
            await asyncio.shield(serving)
