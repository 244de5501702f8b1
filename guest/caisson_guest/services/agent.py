"""caisson.guest.v1.AgentService, served together with the process and file services."""

import asyncio
import os
import socket
from contextlib import suppress

from caisson_guest.model.sizing import Sizing
from caisson_guest.rpc.calls import AsyncMethod, Call, Methods, SyncMethod
from caisson_guest.rpc.server import Server
from caisson_guest.rpc.threads import BlockingCall, in_thread
from caisson_guest.services import free_space, trust, tunnel, warmup
from caisson_guest.services.code import CodeService
from caisson_guest.services.files import service as file_service
from caisson_guest.services.memory import Memory
from caisson_guest.services.processes.cgroups import Cgroups, cpu_microseconds
from caisson_guest.services.processes.logs import LogPool
from caisson_guest.services.processes.service import ProcessService
from caisson_guest.services.processes.table import ProcessTable
from caisson_guest.services.usage import CommandsUsage, Usage
from caisson_guest.system import after_restore, connections, disk, volumes
from caisson_proto.guest.v1 import agent_pb2 as pb

_SERVICE = "caisson.guest.v1.AgentService"


async def serve(listener: socket.socket, host_address: str, sizing: Sizing) -> None:
    cgroups = Cgroups(sizing)
    table = ProcessTable(cgroups, LogPool.on_disk())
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
        self._refresher = after_restore.Refresher()
        self._usage = Usage()
        self._commands = CommandsUsage()
        self._memory = Memory()

    def methods(self) -> Methods:
        return {
            f"{_SERVICE}.Ping": SyncMethod(pb.PingRequest, self._ping),
            f"{_SERVICE}.ReadCpuTime": SyncMethod(pb.ReadCpuTimeRequest, _read_cpu_time),
            f"{_SERVICE}.Refresh": SyncMethod(pb.RefreshRequest, self._refresh),
            f"{_SERVICE}.Freeze": SyncMethod(pb.FreezeRequest, self._freeze),
            f"{_SERVICE}.Prime": AsyncMethod(pb.PrimeRequest, self._warm_up),
            f"{_SERVICE}.Sync": in_thread(pb.SyncRequest, _sync),
            f"{_SERVICE}.MountVolume": in_thread(pb.MountVolumeRequest, volumes.mount),
            f"{_SERVICE}.GrowDisk": in_thread(pb.GrowDiskRequest, disk.grow),
            f"{_SERVICE}.AddTrust": in_thread(pb.AddTrustRequest, trust.add),
            **self._memory.methods(),
        }

    def _ping(self, request: pb.PingRequest) -> pb.PingResponse:
        if request.HasField("time"):
            self._refresher.correct_clock(request.time)
        response = pb.PingResponse()
        # Root in the guest can unmount /proc, and the agent is alive all the same.
        with suppress(OSError):
            response = self._usage.read()
        response.commands_cpu_permille = self._commands.cpu_permille()
        response.memory_kills = self._commands.memory_kills()
        self._memory.forget_released()
        return response

    def _refresh(self, request: pb.RefreshRequest) -> pb.RefreshResponse:
        if request.hostname != self._refresher.hostname:
            # Those of the sandbox that this one is a copy of.
            self._commands.memory_kills()
        self._refresher.refresh(request)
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

    async def _warm_up(self, request: pb.PrimeRequest, call: Call) -> pb.PrimeResponse:
        await warmup.warm_up(self._table, BlockingCall(call), request.for_base)
        return pb.PrimeResponse()


def _read_cpu_time(_: pb.ReadCpuTimeRequest) -> pb.ReadCpuTimeResponse:
    return pb.ReadCpuTimeResponse(commands_microseconds=cpu_microseconds())


def _sync(_: pb.SyncRequest) -> pb.SyncResponse:
    os.sync()
    return pb.SyncResponse()
