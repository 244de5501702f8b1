"""A context: a kernel that is replaced when it ends, and runs one cell at a time."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

from caisson_guest.interpreter import RefusedError, events
from caisson_guest.interpreter.events import Event
from caisson_guest.interpreter.fork_server import ForkServer
from caisson_guest.interpreter.kernel_client import DeadKernelError, KernelClient
from caisson_guest.system import timeouts

GRACE_SECONDS = 10
_INTERRUPT_SECONDS = 2
_POLL_SECONDS = 0.05
_NO_SANDBOX = {"sandbox_id": "", "env": {}}
_FORGOTTEN = "Its variables are gone, and the next cell starts a new one."


@dataclass
class Cell:
    code: str
    sandbox_id: str
    env: dict[str, str]
    emit: Callable[[Event], Awaitable[None]]
    timeout: float | None = None
    abandoned: asyncio.Event = field(default_factory=asyncio.Event)


class CodeContext:
    def __init__(self, fork_server: ForkServer, context_id: str, language: str, cwd: str) -> None:
        self.id = context_id
        self.fields = {"id": context_id, "language": language, "cwd": cwd}
        self._fork_server = fork_server
        self._client: KernelClient | None = None
        self._lock = asyncio.Lock()
        self._closed = False

    async def prepare(self, warmup: str = "") -> None:
        async with self._lock:
            kernel = await self._kernel()
            if warmup:
                await kernel.run(warmup, _NO_SANDBOX, _ignore, counted=False)

    async def restart(self) -> None:
        if self._client:
            self._client.kill()
        await self.prepare()

    def close(self) -> None:
        self._closed = True
        if self._client:
            self._client.kill()

    async def run(self, cell: Cell) -> None:
        try:
            async with timeouts.timeout(cell.timeout) as waiting:
                await self._lock.acquire()
        except TimeoutError:
            await cell.emit(_timeout(cell, "It never began: an earlier cell is still running."))
            return
        try:
            if not cell.abandoned.is_set():
                await self._run(await self._kernel(), cell, waiting.remaining)
        finally:
            self._lock.release()

    async def _run(self, kernel: KernelClient, cell: Cell, seconds: float | None) -> None:
        expired = asyncio.Event()
        traceback = ""

        async def emit(event: Event) -> None:
            nonlocal traceback
            if expired.is_set() and "error" in event:
                traceback = event["error"]["traceback"]
            else:
                await cell.emit(event)

        code = cell.code
        if self.fields["language"] == "bash":
            code = f"get_ipython().run_cell_magic('bash', '', {code + chr(10)!r})"
        guard = asyncio.create_task(_stop_when_due(kernel, cell, seconds, expired))
        try:
            await kernel.run(code, {"sandbox_id": cell.sandbox_id, "env": cell.env}, emit)
            if expired.is_set():
                await cell.emit(_timeout(cell, "It was interrupted.", traceback))
        except DeadKernelError:
            if expired.is_set():
                await cell.emit(_timeout(cell, f"Its kernel had to be ended. {_FORGOTTEN}"))
            else:
                cause = "The kernel crashed, ran out of memory or was restarted."
                await cell.emit(events.error("DeadKernelError", f"{cause} {_FORGOTTEN}"))
        finally:
            guard.cancel()

    async def _kernel(self) -> KernelClient:
        if not self._closed and not (self._client and self._client.alive):
            try:
                self._client = await KernelClient.start(self._fork_server)
                enter = f"__import__('os').chdir({self.fields['cwd']!r})"
                await self._client.run(enter, _NO_SANDBOX, _ignore, counted=False)
            except DeadKernelError:
                raise RefusedError(
                    "WRONG_STATE",
                    "A kernel ended as it started. The sandbox may be out of memory, or its "
                    "ipykernel broken: the output of its interpreter process says which.",
                ) from None
        if self._closed or not self._client:
            self.close()
            raise RefusedError("CONTEXT_NOT_FOUND", f"Context {self.id} has been deleted.")
        return self._client


async def _stop_when_due(
    kernel: KernelClient, cell: Cell, seconds: float | None, expired: asyncio.Event
) -> None:
    """Only a timeout may cost the kernel its variables. A lost connection merely interrupts."""
    try:
        async with timeouts.timeout(seconds):
            await cell.abandoned.wait()
            await _keep_interrupting(kernel)
    except TimeoutError:
        expired.set()
    with suppress(TimeoutError):
        async with timeouts.timeout(GRACE_SECONDS):
            await _keep_interrupting(kernel)
    kernel.kill()


async def _keep_interrupting(kernel: KernelClient) -> None:
    # A kernel ignores the signal until the cell has begun.
    while not kernel.in_cell:  # noqa: ASYNC110
        await asyncio.sleep(_POLL_SECONDS)
    while True:
        kernel.interrupt()
        await asyncio.sleep(_INTERRUPT_SECONDS)


def _timeout(cell: Cell, outcome: str, traceback: str = "") -> Event:
    value = f"The cell did not end within {cell.timeout:g} s. {outcome}"
    return events.error("TimeoutError", value, traceback, timed_out=True)


async def _ignore(_: Event) -> None:
    pass
