"""The calls that a sandbox takes while it waits for disk space: those that can free some."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from google.protobuf.message import Message

from caisson_proto.api.v1 import file_pb2, process_pb2
from caisson_vmm.machines.control import PAUSED
from caisson_vmm.machines.machine import Machine
from caisson_vmm.machines.manager import MachineManager
from caisson_vmm.model.errors import not_resident, waiting_for_disk

_REQUESTS = (
    file_pb2.ListFilesRequest,
    file_pb2.StatFileRequest,
    file_pb2.RemoveFileRequest,
    process_pb2.ListProcessesRequest,
    # A deleted file keeps its space while a process has it open.
    process_pb2.SignalProcessRequest,
)
_CALL_SECONDS = 60


@asynccontextmanager
async def allow_cleanup(
    machines: MachineManager, machine: Machine, request: Message
) -> AsyncIterator[None]:
    """Has the machine's agent answer during the block, if it waits for disk space."""
    if not machine.control.waits_for_disk:
        yield
        return
    if not isinstance(request, _REQUESTS):
        raise waiting_for_disk(machine.id)
    ready, done = asyncio.get_running_loop().create_future(), asyncio.Event()

    # A task of its own, so that a caller that stops reading cannot keep the machine's lock.
    async def serve() -> None:
        async with machines.lock(machine.id):
            if not machine.control.waits_for_disk or machine.state != PAUSED or machine.removed:
                raise not_resident(machine.id)
            async with machine.control.agent_only():
                ready.set_result(None)
                try:
                    await asyncio.wait_for(done.wait(), _CALL_SECONDS)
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
