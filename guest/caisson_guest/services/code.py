"""caisson.api.v1.CodeService: passes each call to the interpreter, starting that if need be."""

import asyncio
import json
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from google.protobuf.descriptor import MethodDescriptor

from caisson_guest import interpreter
from caisson_guest.model import errors
from caisson_guest.model.errors import AgentError
from caisson_guest.rpc.calls import AsyncMethod, Call, Methods
from caisson_guest.services.processes.process import Process
from caisson_guest.services.processes.table import ProcessTable
from caisson_guest.system import timeouts
from caisson_proto.api.v1 import code_pb2, error_pb2, process_pb2

_POLL_SECONDS = 0.1
_NO_KERNEL = (
    "The sandbox cannot start a Jupyter kernel. Use the template code-interpreter-v1, "
    "or run `python3 -m pip install ipykernel` in it as root."
)


def read_interpreter() -> dict[str, bytes]:
    """Its files by path in the sandbox. They can be read only before the root changes."""
    files = {
        f"{interpreter.PROGRAM}/caisson_guest/interpreter/{path.name}": path.read_bytes()
        for path in Path(interpreter.__file__).parent.glob("*.py")
    }
    main = b"from caisson_guest.interpreter.main import main\nmain()\n"
    shared = Path(timeouts.__file__)
    return files | {
        f"{interpreter.PROGRAM}/__main__.py": main,
        f"{interpreter.PROGRAM}/caisson_guest/__init__.py": b"",
        f"{interpreter.PROGRAM}/caisson_guest/system/__init__.py": b"",
        f"{interpreter.PROGRAM}/caisson_guest/system/timeouts.py": shared.read_bytes(),
    }


def install_interpreter(files: dict[str, bytes]) -> None:
    # Whoever reaches its socket runs code as root.
    Path(interpreter.PROGRAM).mkdir(0o700)
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)


class CodeService:
    def __init__(self, table: ProcessTable) -> None:
        self._table = table
        self._connecting = asyncio.Lock()

    def methods(self) -> Methods:
        return {
            method.full_name: AsyncMethod(
                getattr(code_pb2, method.input_type.name), partial(self._forward, method)
            )
            for method in code_pb2.DESCRIPTOR.services_by_name["CodeService"].methods
        }

    async def _forward(self, method: MethodDescriptor, request: Any, call: Call) -> None:
        fields = {name: getattr(request, name) for name in request.DESCRIPTOR.fields_by_name}
        line = json.dumps({"method": method.name, **fields}, default=dict)
        reader, writer = await self._connect()
        with closing(writer):
            writer.write(line.encode() + b"\n")
            while (reply := await _next_reply(reader)) is not None:
                await call.send(getattr(code_pb2, method.output_type.name)(**reply))

    async def _connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        async with self._connecting:
            server: Process | None = None
            while True:
                try:
                    return await asyncio.open_unix_connection(
                        interpreter.SOCKET, limit=interpreter.MAX_REPLY_BYTES
                    )
                except (FileNotFoundError, ConnectionRefusedError):
                    if server and server.exit and server.exit.code:
                        raise AgentError(errors.WRONG_STATE, _NO_KERNEL) from None
                    # It ends with 0 if another holds the lock, which may be on its way out.
                    if not server or server.exit:
                        server = await self._start()
                await asyncio.sleep(_POLL_SECONDS)

    async def _start(self) -> Process:
        command = process_pb2.Command(argv=interpreter.ARGV, user="root")
        try:
            return await self._table.start(command)
        except AgentError as error:
            if error.reason != errors.FILE_NOT_FOUND:
                raise
            raise AgentError(errors.WRONG_STATE, _NO_KERNEL) from None


async def _next_reply(reader: asyncio.StreamReader) -> dict[str, Any] | None:
    try:
        line = json.loads(await reader.readuntil())
    except (asyncio.IncompleteReadError, ConnectionError):
        raise AgentError(
            errors.WRONG_STATE,
            "The sandbox's interpreter has ended, and its contexts with it. The next call starts "
            f"it again. If the sandbox ran out of memory, give it more: {errors.MORE_MEMORY}.",
        ) from None
    if "reason" in line:
        reason = error_pb2.ErrorReason.Value(f"ERROR_REASON_{line['reason']}")
        raise AgentError(reason, line["message"])
    reply: dict[str, Any] | None = line.get("reply")
    return reply
