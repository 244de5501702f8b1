"""The agent's ends of a process's pipes or terminal."""

import asyncio
import fcntl
import os
import termios
from collections.abc import Callable
from contextlib import suppress

from caisson_guest.model import errors
from caisson_guest.model.errors import AgentError
from caisson_guest.rpc.calls import ready
from caisson_guest.services.processes.logs import READ_BYTES, Log

# More than the kernel buffers for a terminal.
_TERMINAL_BYTES = 128 * 1024
# A background job that floods its pipe is slowed, so that it leaves the agent to the commands.
_FLOOD_PAUSE_SECONDS = 0.01
_MAX_WAITING_INPUTS = 8
_MAX_WRITERS = 64


class Outputs:
    """Moves output into a log, for as long as any process holds the other ends."""

    def __init__(self, kinds: dict[int, int], log: Log, notify: Callable[[], None]) -> None:
        self._kinds = kinds
        self._log = log
        self._notify = notify
        self._loop = asyncio.get_running_loop()
        self._closed = asyncio.Event()
        self.is_paused = False
        self.in_background = False
        self._resume()

    @property
    def is_open(self) -> bool:
        return bool(self._kinds)

    @property
    def taken(self) -> int:
        return self._log.end

    @property
    def has_backlog(self) -> bool:
        return any(map(_buffered, self._kinds))

    def drain(self, is_terminal: bool) -> None:
        """Takes what is in the pipes now, room or not, and sees whether their end follows."""
        for descriptor in list(self._kinds):
            left = _TERMINAL_BYTES if is_terminal else _buffered(descriptor)
            while left >= 0 and (count := self._take(descriptor, READ_BYTES)):
                left -= count

    async def wait_until_closed(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._closed.wait()

    def _pause(self) -> None:
        self.is_paused = True
        for descriptor in self._kinds:
            self._loop.remove_reader(descriptor)

    def _resume(self) -> None:
        self.is_paused = False
        for descriptor in self._kinds:
            self._loop.add_reader(descriptor, self._collect, descriptor)

    def _collect(self, descriptor: int) -> None:
        if not (room := self._log.room()):
            self._pause()
            self._log.when_room(self._resume)
        elif self._take(descriptor, room) > READ_BYTES // 2 and self.in_background:
            self._pause()
            self._loop.call_later(_FLOOD_PAUSE_SECONDS, self._resume)

    def _take(self, descriptor: int, limit: int) -> int:
        data = _read(descriptor, limit)
        if data is None:
            return 0
        if data:
            self._log.append(self._kinds[descriptor], data)
        else:
            del self._kinds[descriptor]
            self._loop.remove_reader(descriptor)
            os.close(descriptor)
            if not self._kinds:
                self._closed.set()
        self._notify()
        return len(data)


class Input:
    """Writes to a process, one call's data at a time and in the order of the calls."""

    def __init__(self, descriptor: int, is_terminal: bool) -> None:
        self._descriptor = descriptor
        self._is_terminal = is_terminal
        self._lock = asyncio.Lock()
        self._waiting = 0
        self._room: asyncio.Task[None] | None = None
        self._closed = False
        self._mid_line = False
        # By writer, the latest last.
        self._written: dict[str, int] = {}

    async def write(self, data: bytes, offset: int | None, close: bool, writer: str) -> int:
        """Gives how much of the writer's input the process has had."""
        if self._waiting >= _MAX_WAITING_INPUTS:
            raise AgentError(
                errors.LIMIT_EXCEEDED,
                "The process is not reading its input. Wait for earlier input to be taken.",
            )
        self._waiting += 1
        try:
            async with self._lock:
                written = self._recall(writer)
                if offset is not None:
                    data = _unwritten(data, offset, written)
                await self._write_all(data, writer)
                if close and not self._is_terminal:
                    self.close()
                elif close and not self._closed:
                    # A terminal cannot be half closed. Ctrl-D ends a line, and then the input.
                    await self._write_all(b"\x04\x04" if self._mid_line else b"\x04", None)
                return self._written[writer]
        finally:
            self._waiting -= 1
            self._release()

    def close(self) -> None:
        self._closed = True
        if self._room:
            self._room.cancel()
        self._release()

    def _release(self) -> None:
        if self._closed and not self._waiting and self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1

    def _recall(self, writer: str) -> int:
        self._written[writer] = self._written.pop(writer, 0)
        if len(named := [name for name in self._written if name]) > _MAX_WRITERS:
            del self._written[named[0]]
        return self._written[writer]

    async def _write_all(self, data: bytes, writer: str | None) -> None:
        left = memoryview(data)
        while left:
            if self._closed:
                raise AgentError(errors.WRONG_STATE, "The process's input is closed.")
            try:
                count = os.write(self._descriptor, left)
                left = left[count:]
                if writer is not None:
                    self._written[writer] += count
            except BlockingIOError:
                await self._wait_for_room()
            except OSError:
                self.close()
        if data:
            self._mid_line = data[-1] not in b"\r\n\x04"

    async def _wait_for_room(self) -> None:
        """Also returns when the input is closed."""
        self._room = asyncio.create_task(ready(self._descriptor, to_write=True))
        try:
            await asyncio.wait([self._room])
        finally:
            self._room.cancel()
            await asyncio.wait([self._room])


def _unwritten(data: bytes, offset: int, written: int) -> bytes:
    if offset > written:
        raise AgentError(
            errors.INVALID_ARGUMENT,
            f"The process has had {written} bytes of input, so offset {offset} would "
            "leave a gap. Send the earlier input first.",
        )
    return data[written - offset :]


def _read(descriptor: int, limit: int) -> bytes | None:
    """Gives None if there is nothing yet, and no bytes at the end."""
    try:
        return os.read(descriptor, limit)
    except BlockingIOError:
        return None
    except OSError:
        # A terminal's end is EIO.
        return b""


def _buffered(descriptor: int) -> int:
    try:
        return int.from_bytes(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)), "little")
    except OSError:
        # A terminal that has been hung up.
        return 0
