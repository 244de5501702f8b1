"""caisson.api.v1.ProcessService."""

from contextlib import aclosing

from caisson_guest import wire
from caisson_guest.calls import Call, Immediate, Methods, Waiting
from caisson_guest.processes.table import ProcessTable
from caisson_proto.api.v1 import process_pb2 as pb

_SERVICE = "caisson.api.v1.ProcessService"


class ProcessService:
    def __init__(self, table: ProcessTable) -> None:
        self._table = table

    def methods(self) -> Methods:
        return {
            f"{_SERVICE}.StartProcess": Waiting(pb.StartProcessRequest, self._start),
            f"{_SERVICE}.AttachProcess": Waiting(pb.AttachProcessRequest, self._attach),
            f"{_SERVICE}.ReadLog": Waiting(pb.ReadLogRequest, self._read_log),
            f"{_SERVICE}.ListProcesses": Immediate(pb.ListProcessesRequest, self._list),
            f"{_SERVICE}.SendInput": Waiting(pb.SendInputRequest, self._send_input),
            f"{_SERVICE}.SignalProcess": Immediate(pb.SignalProcessRequest, self._signal),
            f"{_SERVICE}.ResizeTerminal": Immediate(pb.ResizeTerminalRequest, self._resize),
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
        process = self._table.find(request.pid)
        async with aclosing(process.read_log(request.offset, request.follow)) as events:
            async for event in events:
                await call.send(pb.ReadLogResponse(event=event))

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
