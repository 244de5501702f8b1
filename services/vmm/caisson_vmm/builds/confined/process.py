"""The vmm's side of a confined process, which may have been taken over by what it has read."""

import asyncio
import atexit
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing, closing, suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from caisson_vmm.builds.confined.channel import MAX_ERROR_CHARACTERS, Channel, Message
from caisson_vmm.builds.log import printable
from caisson_vmm.builds.oci.retries import PullError
from caisson_vmm.model.errors import BuildError

M = TypeVar("M", bound=BaseModel)
Connect = Callable[[str, int], Awaitable[socket.socket]]
_INHERITED = ("LD_LIBRARY_PATH", "OPENSSL_", "PATH", "PYTHON", "SSL_CERT_")


class _Failure(BaseModel):
    error: str = Field(max_length=MAX_ERROR_CHARACTERS)
    transient: bool = False
    status: int = 0
    wait: float = Field(default=0, ge=0)


class _Address(BaseModel):
    connect: str = Field(pattern=r"^[!-~]{1,255}$")
    port: int = Field(gt=0, lt=65536)


def broken() -> BuildError:
    return BuildError(
        "The process that reads the build's images and archives has failed, which one that is "
        "damaged or very large can cause. The worker's log says if it could not start."
    )


def checked(model: type[M], value: Any) -> M:
    try:
        return model.model_validate(value)
    except ValidationError:
        raise broken() from None


class ForkServer:
    """It starts when it is first needed, and ends with this process."""

    def __init__(self, *command: str) -> None:
        self._command = command
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def fork(self, words: Sequence[str]) -> socket.socket:
        if self._running and self._running[0].poll() is not None:
            self.close()
        if not self._running:
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            env = {name: value for name, value in os.environ.items() if name.startswith(_INHERITED)}
            with theirs:
                process = subprocess.Popen(
                    self._command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, env=env
                )
            self._running = process, ours
        ours, theirs = socket.socketpair()
        # If it has just died, the first call says so.
        with theirs, suppress(ConnectionError):
            socket.send_fds(self._running[1], [json.dumps(words).encode()], [theirs.fileno()])
        return ours

    def close(self) -> None:
        if self._running:
            (process, requests), self._running = self._running, None
            requests.close()
            process.kill()
            process.wait()


SERVER = ForkServer(sys.executable, "-P", "-m", f"{__package__}.fork_server")
atexit.register(SERVER.close)


class Confined:
    """One of `fork_server.PROGRAMS`. It starts at the first call."""

    def __init__(self, program: str, scratch: Path, arguments: Sequence[str] = ()) -> None:
        self._words = [program, str(scratch), *arguments]
        self._calls: Channel | None = None
        self._pidfd: int | None = None
        self._turn = asyncio.Lock()

    def close(self) -> None:
        if self._calls:
            self._calls.close()
        # Without one it has been given nothing to read, and ends by itself.
        if self._pidfd is not None:
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._pidfd, signal.SIGKILL)
            os.close(self._pidfd)
        self._calls = self._pidfd = None

    async def _begin(self, call: socket.socket) -> None:
        async with self._turn:
            self._calls = self._calls or Channel(SERVER.fork(self._words))
            if self._pidfd is None:
                self._pidfd = await self._calls.receive_descriptor()
            await self._calls.send(Message(descriptor=call.fileno()))

    async def call(
        self, name: str, request: Message, connect: Connect | None = None
    ) -> AsyncGenerator[Message, None]:
        """Gives its answers. With `connect`, it may ask for connections meanwhile."""
        ours, theirs = socket.socketpair()
        with closing(Channel(ours)) as channel:
            try:
                with theirs:
                    await self._begin(theirs)
                fields = request.fields | {"call": name}
                await channel.send(Message(fields, request.data, request.descriptor))
                while "end" not in (answer := await channel.receive()).fields:
                    if "error" in answer.fields:
                        failure = checked(_Failure, answer.fields).model_dump()
                        raise PullError(printable(failure.pop("error")), **failure)
                    if connect and "connect" in answer.fields:
                        address = checked(_Address, answer.fields)
                        with await connect(address.connect, address.port) as connected:
                            await channel.send(Message(descriptor=connected.fileno()))
                    else:
                        yield answer
                    # A process that always has more to say must not hold up the vmm.
                    await asyncio.sleep(0)
            except ConnectionError:
                raise broken() from None

    async def ask(self, name: str, request: Message) -> bytes:
        """For a call with one answer."""
        async with aclosing(self.call(name, request)) as answers:
            async for answer in answers:
                return answer.data
        raise broken()
