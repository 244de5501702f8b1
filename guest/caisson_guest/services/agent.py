"""caisson.guest.v1.AgentService, served together with the process and file services."""

import asyncio
import os
import socket
from contextlib import suppress
from functools import partial

from caisson_guest.model.sizing import Sizing
from caisson_guest.rpc.calls import Call, Immediate, Methods, Waiting
from caisson_guest.rpc.server import Server
from caisson_guest.rpc.threads import BlockingCall
from caisson_guest.services import free_space, tunnel, warmup
from caisson_guest.services.code import CodeService
from caisson_guest.services.files import service as file_service
from caisson_guest.services.processes.cgroups import Cgroups
from caisson_guest.services.processes.logs import LogStore
from caisson_guest.services.processes.service import ProcessService
from caisson_guest.services.processes.table import ProcessTable
from caisson_guest.services.usage import CommandsUsage, Usage
from caisson_guest.system import after_restore, connections, volumes
from caisson_proto.guest.v1 import agent_pb2 as pb

_SERVICE = "caisson.guest.v1.AgentService"


async def serve(listener: socket.socket, host_address: str, sizing: Sizing) -> None:
    cgroups = Cgroups(sizing)
    table = ProcessTable(cgroups, LogStore.on_disk())
    methods = {
        **AgentService(table, cgroups, listener.getsockname()).methods(),
        **ProcessService(table).methods(),
        **file_service.methods(),
        **free_space.methods(),
        **tunnel.methods(),
        **CodeService(table).methods(),
    }
    Server(listener, host_address, methods)
    await asyncio.Event().wait()


class AgentService:
    def __init__(self, table: ProcessTable, cgroups: Cgroups, address: tuple[str, int]) -> None:
        self._address = address
        self._table = table
        self._cgroups = cgroups
        self._identity = after_restore.Identity()
        self._usage = Usage()
        self._commands = CommandsUsage()

    def methods(self) -> Methods:
        return {
            f"{_SERVICE}.Ping": Immediate(pb.PingRequest, self._ping),
            f"{_SERVICE}.Refresh": Immediate(pb.RefreshRequest, self._refresh),
            f"{_SERVICE}.Freeze": Immediate(pb.FreezeRequest, self._freeze),
            f"{_SERVICE}.Prime": Waiting(pb.PrimeRequest, self._prime),
            f"{_SERVICE}.Sync": Waiting(pb.SyncRequest, self._sync),
            f"{_SERVICE}.MountVolume": Waiting(pb.MountVolumeRequest, self._mount),
        }

    def _ping(self, request: pb.PingRequest) -> pb.PingResponse:
        if request.HasField("time"):
            self._identity.correct_clock(request.time)
        response = pb.PingResponse()
        # Root in the guest can unmount /proc, and the agent is alive all the same.
        with suppress(OSError):
            response = self._usage.read()
        response.commands_cpu_permille = self._commands.cpu_permille()
        response.memory_kills = self._commands.memory_kills()
        return response

    def _refresh(self, request: pb.RefreshRequest) -> pb.RefreshResponse:
        if request.hostname != self._identity.hostname:
            # Those of the sandbox that this one is a copy of.
            self._commands.memory_kills()
        self._identity.refresh(request)
        if request.new_network:
            with suppress(OSError):
                connections.abort_outbound(*self._address)
        self._commands.restart()
        self._cgroups.thaw()
        with suppress(OSError):
            self._usage.restart()
        return pb.RefreshResponse()

    def _freeze(self, _: pb.FreezeRequest) -> pb.FreezeResponse:
        self._cgroups.freeze()
        return pb.FreezeResponse()

    async def _prime(self, request: pb.PrimeRequest, call: Call) -> pb.PrimeResponse:
        await warmup.prime(self._table, BlockingCall(call), request.for_base)
        return pb.PrimeResponse()

    async def _sync(self, _: pb.SyncRequest, call: Call) -> pb.SyncResponse:
        await BlockingCall(call).run(os.sync)
        return pb.SyncResponse()

    async def _mount(self, request: pb.MountVolumeRequest, call: Call) -> pb.MountVolumeResponse:
        return await BlockingCall(call).run(partial(volumes.mount, request))
