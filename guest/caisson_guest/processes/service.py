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
            f"{_SERVICE}.ListProcesses": Immediate(pb.ListProcessesRequest, self._list),
            f"{_SERVICE}.SendInput": Waiting(pb.SendInputRequest, self._send_input),
            f"{_SERVICE}.SignalProcess": Immediate(pb.SignalProcessRequest, self._signal),
            f"{_SERVICE}.ResizeTerminal": Immediate(pb.ResizeTerminalRequest, self._resize),
        }

    async def _start(self, request: pb.StartProcessRequest, call: Call) -> None:
        process = await self._table.start(request.command, request.idempotency_key)
        async with aclosing(process.events(0)) as events:
            async for event in events:
                await call.send(pb.StartProcessResponse(event=event))
                if request.detach:
                    return

    async def _attach(self, request: pb.AttachProcessRequest, call: Call) -> None:
        offset = None if request.from_now else request.offset
        async with aclosing(self._table.find(request.pid).events(offset)) as events:
            async for event in events:
                await call.send(pb.AttachProcessResponse(event=event))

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
