"""caisson.api.v1.ProcessService."""

import asyncio
from contextlib import aclosing

from caisson_guest.rpc import wire
from caisson_guest.rpc.calls import AsyncMethod, Call, Methods, SyncMethod
from caisson_guest.services.processes.process import Process
from caisson_guest.services.processes.table import ProcessTable
from caisson_proto.api.v1 import process_pb2 as pb

_SERVICE = "caisson.api.v1.ProcessService"
_POLL_SECONDS = 0.5
_TITLE_BYTES = 400


class ProcessService:
    def __init__(self, table: ProcessTable) -> None:
        self._table = table

    def methods(self) -> Methods:
        return {
            f"{_SERVICE}.StartProcess": AsyncMethod(pb.StartProcessRequest, self._start),
            f"{_SERVICE}.AttachProcess": AsyncMethod(pb.AttachProcessRequest, self._attach),
            f"{_SERVICE}.ReadLog": AsyncMethod(pb.ReadLogRequest, self._read_log),
            f"{_SERVICE}.ListProcesses": SyncMethod(pb.ListProcessesRequest, self._list),
            f"{_SERVICE}.SendInput": AsyncMethod(pb.SendInputRequest, self._send_input),
            f"{_SERVICE}.SignalProcess": SyncMethod(pb.SignalProcessRequest, self._signal),
            f"{_SERVICE}.ResizeTerminal": SyncMethod(pb.ResizeTerminalRequest, self._resize),
        }

    async def _start(self, request: pb.StartProcessRequest, call: Call) -> None:
        process = await self._table.start(request.command, request.idempotency_key)
        if request.detach:
            process.expect_reader()
            await call.send(pb.StartProcessResponse(event=pb.ProcessEvent(started=process.pid)))
            return
        async with aclosing(process.events(0, request.stall_ms / 1000)) as events:
            async for event in events:
                await call.send(pb.StartProcessResponse(event=event))

    async def _attach(self, request: pb.AttachProcessRequest, call: Call) -> None:
        process = self._table.find(request.pid)
        offset = process.offset_for(request)
        async with aclosing(process.events(offset, request.stall_ms / 1000)) as events:
            async for event in events:
                await call.send(pb.AttachProcessResponse(event=event))

    async def _read_log(self, request: pb.ReadLogRequest, call: Call) -> None:
        if not request.pid:
            await self._read_all_logs(request.follow, call)
            return
        process = self._table.find(request.pid)
        async with aclosing(process.read_log(request.offset, request.follow)) as events:
            async for event in events:
                await call.send(pb.ReadLogResponse(event=event, pid=process.pid))

    async def _read_all_logs(self, follow: bool, call: Call) -> None:
        offsets: dict[Process, int] = {}
        while True:
            offsets = {each: offsets.get(each, 0) for each in self._table.all()}
            for process, offset in offsets.items():
                if process.has_terminal or offset == process.output_bytes:
                    continue
                title = " ".join(process.describe(_TITLE_BYTES).argv)
                async with aclosing(process.read_log(offset, follow=False)) as events:
                    async for event in events:
                        await call.send(
                            pb.ReadLogResponse(event=event, pid=process.pid, title=title)
                        )
                        offsets[process] = event.offset
            if not follow:
                return
            await asyncio.sleep(_POLL_SECONDS)

    def _list(self, _: pb.ListProcessesRequest) -> pb.ListProcessesResponse:
        processes = self._table.all()
        share = wire.MAX_GUEST_PAYLOAD // 2 // max(len(processes), 1)
        return pb.ListProcessesResponse(processes=[each.describe(share) for each in processes])

    async def _send_input(self, request: pb.SendInputRequest, _: Call) -> pb.SendInputResponse:
        offset = request.offset if request.HasField("offset") else None
        process = self._table.find(request.pid)
        written = await process.send_input(request.data, offset, request.close, request.writer)
        return pb.SendInputResponse(offset=written)

    def _signal(self, request: pb.SignalProcessRequest) -> pb.SignalProcessResponse:
        process = self._table.find(request.pid)
        process.signal(request.signal)
        return pb.SignalProcessResponse(ended=process.exit is not None)

    def _resize(self, request: pb.ResizeTerminalRequest) -> pb.ResizeTerminalResponse:
        self._table.find(request.pid).resize(request.size)
        return pb.ResizeTerminalResponse()
