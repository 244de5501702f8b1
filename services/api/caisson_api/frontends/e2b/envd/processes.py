"""process.Process: commands and terminals. A process that has ended is no longer found."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any, Literal

from pydantic import Field

from caisson_api.frontends.e2b.envd.connect import Call, ConnectError, Document, Message, Service
from caisson_api.frontends.e2b.envd.events import Translator
from caisson_api.frontends.e2b.envd.sandbox import SandboxHandle
from caisson_api.frontends.e2b.files import Uint32
from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.model.preemption import preempted_during_call
from caisson_proto.api.v1 import process_pb2 as pb

service = Service("process.Process")

_PING: Document = {"event": {"keepalive": {}}}
_SIGNALS = {"SIGNAL_SIGKILL": 9, "SIGNAL_SIGTERM": 15}
_INPUT_BYTES = 1 << 20
# The blocking SDKs keep a background command's stream open, and read it only in `wait`.
_STALL_MS = 10_000
_REATTACH_PAUSES = (0.1, 0.5, 1, 2, 4, 8, 15, 30)


class Config(Message):
    cmd: str
    args: tuple[str, ...] = ()
    envs: dict[str, str] = Field(default_factory=dict)
    cwd: str = ""


class Size(Message):
    cols: Uint32 = 0
    rows: Uint32 = 0


class Pty(Message):
    size: Size = Size()

    def native(self) -> pb.TerminalSize:
        return pb.TerminalSize(columns=self.size.cols or 80, rows=self.size.rows or 24)


class Start(Message):
    process: Config
    pty: Pty | None = None
    tag: str = ""
    stdin: bool = True


class Selector(Message):
    pid: Uint32 = 0
    tag: str = ""


class Selection(Message):
    process: Selector


class Update(Selection):
    pty: Pty | None = None


class Input(Message):
    stdin: bytes = b""
    pty: bytes = b""


class Data(Message):
    input: Input = Input()


class SendInput(Selection, Data):
    pass


class StreamInput(Message):
    start: Selection | None = None
    data: Data | None = None
    keepalive: Message | None = None


class SendSignal(Selection):
    signal: Literal["SIGNAL_SIGKILL", "SIGNAL_SIGTERM"]


def _not_found(selector: Selector) -> ConnectError:
    which = f"tag {selector.tag[:100]!r}" if selector.tag else f"pid {selector.pid}"
    return ConnectError("not_found", f"No process with {which} is running.")


async def _running(sandbox: SandboxHandle) -> Sequence[pb.Process]:
    listed = await sandbox.router.unary(pb.ListProcessesRequest(sandbox_id=sandbox.id))
    return [process for process in listed.processes if not process.HasField("exit")]


async def _find(sandbox: SandboxHandle, selector: Selector) -> pb.Process:
    for process in await _running(sandbox):
        if process.tag == selector.tag if selector.tag else process.pid == selector.pid:
            return process
    raise _not_found(selector)


async def _address(sandbox: SandboxHandle, selector: Selector) -> dict[str, Any]:
    pid = (await _find(sandbox, selector)).pid if selector.tag else selector.pid
    return {"sandbox_id": sandbox.id, "pid": pid}


async def _follow(sandbox: SandboxHandle, request: Any) -> AsyncGenerator[pb.ProcessEvent, None]:
    """Outlasts a vmm's restart and a preemption: a caller who tries again runs it twice."""
    pid, pauses = 0, iter(_REATTACH_PAUSES)
    while True:
        try:
            async with aclosing(sandbox.router.server_stream(request)) as responses:
                async for response in responses:
                    event, pauses = response.event, iter(_REATTACH_PAUSES)
                    offset = event.offset
                    if not (pid and event.HasField("started")):
                        pid = pid or event.started
                        yield event
                    if event.HasField("exited"):
                        pid = 0
            return
        except CaissonError as error:
            preempted = error.message == preempted_during_call(sandbox.id)
            if not (pid and (error.reason == Reason.UNAVAILABLE or preempted)):
                raise
            if (pause := next(pauses, None)) is None:
                raise CaissonError(
                    Reason.UNAVAILABLE,
                    f"The sandbox cannot be reached. The command was started, as process {pid}, "
                    "and may still be running.",
                ) from None
        await asyncio.sleep(pause)
        request = pb.AttachProcessRequest(
            sandbox_id=sandbox.id, pid=pid, offset=offset, stall_ms=_STALL_MS
        )


async def _events(call: Call, request: Any, terminal: bool) -> AsyncGenerator[Document, None]:
    translator = Translator(terminal)
    try:
        async with aclosing(_follow(call.sandbox, request)) as events:
            async for event in events:
                if event.exited.timed_out:
                    raise call.overdue()
                for translated in translator.translate(event):
                    yield {"event": translated}
    except CaissonError as error:
        # The working folder or the program is missing, which E2B counts as a bad argument.
        if error.reason == Reason.FILE_NOT_FOUND:
            raise ConnectError("invalid_argument", error.message) from None
        raise


async def _send(sandbox: SandboxHandle, selector: Selector, given: Input) -> None:
    address = await _address(sandbox, selector)
    data = given.stdin or given.pty
    try:
        for start in range(0, len(data) or 1, _INPUT_BYTES):
            piece = data[start : start + _INPUT_BYTES]
            await sandbox.router.unary(pb.SendInputRequest(**address, data=piece))
    except CaissonError as error:
        if error.reason == Reason.WRONG_STATE:
            await _find(sandbox, selector)
        raise


@service.server_stream("Start", Start, _PING)
def _start(call: Call, request: Start) -> AsyncGenerator[Document, None]:
    config = request.process
    command = pb.Command(
        argv=[config.cmd, *config.args],
        env=config.envs,
        cwd=config.cwd,
        user=call.sandbox.user,
        timeout_ms=call.timeout_ms,
        open_stdin=request.stdin,
        terminal=request.pty.native() if request.pty else None,
        tag=request.tag,
    )
    start = pb.StartProcessRequest(sandbox_id=call.sandbox.id, command=command, stall_ms=_STALL_MS)
    return _events(call, start, request.pty is not None)


@service.server_stream("Connect", Selection, _PING)
async def _connect(call: Call, request: Selection) -> AsyncGenerator[Document, None]:
    process = await _find(call.sandbox, request.process)
    # It gets what no one has been sent. An agent from before logs knows only `from_now`.
    attach = pb.AttachProcessRequest(
        sandbox_id=call.sandbox.id,
        pid=process.pid,
        from_now=True,
        from_unread=True,
        stall_ms=_STALL_MS,
    )
    async with aclosing(_events(call, attach, process.terminal)) as events:
        async for event in events:
            yield event


@service.unary("List", Message)
async def _list(call: Call, _: Message) -> Document:
    def listed(process: pb.Process) -> Document:
        program, *arguments = process.argv or [""]
        config = {"cmd": program, "args": arguments, "envs": dict(process.env), "cwd": process.cwd}
        return {"pid": process.pid, "config": config} | (
            {"tag": process.tag} if process.tag else {}
        )

    return {"processes": [listed(process) for process in await _running(call.sandbox)]}


@service.unary("Update", Update)
async def _update(call: Call, request: Update) -> Document:
    address = await _address(call.sandbox, request.process)
    if request.pty:
        await call.router.unary(pb.ResizeTerminalRequest(**address, size=request.pty.native()))
    return {}


@service.unary("SendInput", SendInput)
async def _send_input(call: Call, request: SendInput) -> Document:
    await _send(call.sandbox, request.process, request.input)
    return {}


@service.client_stream("StreamInput")
async def _stream_input(call: Call) -> None:
    selector = None
    async for request in call.messages(StreamInput):
        if request.start:
            selector = Selector(pid=(await _find(call.sandbox, request.start.process)).pid)
        elif request.data:
            if selector is None:
                raise ConnectError("invalid_argument", "Send a start event before any data.")
            await _send(call.sandbox, selector, request.data.input)
    await call.send({})


@service.unary("CloseStdin", Selection)
async def _close_stdin(call: Call, request: Selection) -> Document:
    address = await _address(call.sandbox, request.process)
    await call.router.unary(pb.SendInputRequest(**address, close=True))
    return {}


@service.unary("SendSignal", SendSignal)
async def _send_signal(call: Call, request: SendSignal) -> Document:
    address = await _address(call.sandbox, request.process)
    signal = pb.SignalProcessRequest(**address, signal=_SIGNALS[request.signal])
    if (await call.router.unary(signal)).ended:
        raise _not_found(request.process)
    return {}
