"""The server's client of one kernel: its process, and the Jupyter messages to and from it."""

import asyncio
import os
import secrets
import signal
import sys
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import zmq
from jupyter_client.session import Session
from zmq.asyncio import Context

from caisson_guest import interpreter
from caisson_guest.interpreter.events import Event, events_of
from caisson_guest.interpreter.fork_server import ForkServer
from caisson_guest.interpreter.kernel import PORTS

_GREETING_SECONDS = 0.5


class DeadKernelError(Exception):
    """The kernel's process has ended."""


def _log(content: Mapping[str, str]) -> None:
    stream = sys.stderr if content.get("name") == "stderr" else sys.stdout
    with suppress(OSError):
        stream.buffer.write(str(content.get("text", "")).encode(errors="replace"))
        stream.flush()


class KernelClient:
    def __init__(self, pid: int, address: str) -> None:
        self._pid = pid
        self._address = address
        self._session = Session(key=b"")
        self._requests = self._connect(zmq.DEALER, PORTS["shell_port"])
        self._output = self._connect(zmq.SUB, PORTS["iopub_port"])
        self._output.subscribe(b"")
        # The id of the request whose messages are kept. At first all are.
        self._awaited: str | None = None
        # None here means that the kernel has ended.
        self._messages: asyncio.Queue[Any] = asyncio.Queue()
        self._readers = [
            asyncio.create_task(read()) for read in (self._route_output, self._drop_replies)
        ]
        self.alive = True
        self.in_cell = False
        self._process = os.pidfd_open(pid)
        asyncio.get_running_loop().add_reader(self._process, self.kill)

    @classmethod
    async def start(cls, fork_server: ForkServer) -> Self:
        address = f"{interpreter.PROGRAM}/kernel-{secrets.token_hex(8)}"
        try:
            kernel = cls(await fork_server.fork(address), address)
        except ProcessLookupError:
            raise DeadKernelError from None
        # What a kernel publishes before the subscription reaches it is lost.
        while True:
            kernel._session.send(kernel._requests, "kernel_info_request", {})
            with suppress(TimeoutError):
                await asyncio.wait_for(kernel._next(), _GREETING_SECONDS)
                return kernel

    async def run(
        self,
        code: str,
        metadata: Mapping[str, object],
        emit: Callable[[Event], Awaitable[None]],
        counted: bool = True,
    ) -> None:
        if not self.alive:
            raise DeadKernelError
        options = {"silent": False, "allow_stdin": False, "stop_on_error": False}
        content = {"code": code, "store_history": counted, **options}
        request = self._session.msg("execute_request", content, metadata=metadata)
        self._awaited, self._messages = request["msg_id"], asyncio.Queue()
        self._session.send(self._requests, request)
        try:
            while True:
                message = await self._next()
                kind, content = message["msg_type"], message["content"]
                if kind == "status" and content["execution_state"] == "idle":
                    return
                self.in_cell |= kind == "execute_input"
                for event in events_of(kind, content):
                    await emit(event)
        finally:
            self._awaited, self.in_cell = "", False

    def interrupt(self) -> None:
        self._signal(signal.SIGINT)

    def kill(self) -> None:
        if not self.alive:
            return
        self._signal(signal.SIGKILL)
        self.alive = False
        asyncio.get_running_loop().remove_reader(self._process)
        os.close(self._process)
        for reader in self._readers:
            reader.cancel()
        self._requests.close()
        self._output.close()
        self._messages.put_nowait(None)
        for path in Path(self._address).parent.glob(f"{Path(self._address).name}*"):
            path.unlink()

    def _signal(self, number: int) -> None:
        if self.alive:
            with suppress(ProcessLookupError):
                os.killpg(self._pid, number)

    def _connect(self, kind: int, port: int) -> Any:
        connection = Context.instance().socket(kind)
        connection.linger = 0
        # A publisher drops what does not fit, so a slow client's output has to wait here.
        connection.rcvhwm = 0
        connection.connect(f"ipc://{self._address}-{port}")
        return connection

    async def _next(self) -> Any:
        if (message := await self._messages.get()) is None:
            raise DeadKernelError
        return message

    async def _route_output(self) -> None:
        """What is printed after its cell has ended goes to the interpreter's own log."""
        while True:
            _, parts = self._session.feed_identities(await self._output.recv_multipart())
            message = self._session.deserialize(parts)
            if self._awaited in (None, message["parent_header"].get("msg_id")):
                self._messages.put_nowait(message)
            elif message["msg_type"] == "stream":
                _log(message["content"])
            await asyncio.sleep(0)

    async def _drop_replies(self) -> None:
        while True:
            await self._requests.recv_multipart()
