"""The agent's ends of a process's pipes or terminal."""

import asyncio
import fcntl
import os
import termios
from collections.abc import Callable

from caisson_guest import errors
from caisson_guest.calls import ready
from caisson_guest.errors import AgentError
from caisson_guest.processes.output import OutputLog

_READ_BYTES = 64 * 1024
# More than the kernel buffers for a terminal.
_TERMINAL_BYTES = 128 * 1024
# A background child that floods its pipe is slowed, so that the agent does not spin for nothing.
_DISCARD_PAUSE_SECONDS = 0.01
_MAX_WAITING_INPUTS = 8
_MAX_WRITERS = 64


class Outputs:
    """Moves a process's output into its log, while the log has room."""

    def __init__(self, kinds: dict[int, int], log: OutputLog, notify: Callable[[], None]) -> None:
        self._kinds = kinds
        self._log = log
        self._notify = notify
        self._loop = asyncio.get_running_loop()
        self._resume()

    def finish(self, is_terminal: bool) -> None:
        """Takes what the ended process left in its pipes, without waiting for its children.

        What they write later is read and dropped, so that they neither block nor get SIGPIPE.
        """
        for descriptor, kind in self._kinds.items():
            left = _TERMINAL_BYTES if is_terminal else _buffered(descriptor)
            while left > 0 and (data := _read(descriptor)):
                self._log.append(kind, data)
                left -= len(data)
            self._loop.add_reader(descriptor, self._discard, descriptor)
        self._kinds = {}

    def _resume(self) -> None:
        for descriptor in self._kinds:
            self._loop.add_reader(descriptor, self._collect, descriptor)

    def _collect(self, descriptor: int) -> None:
        data = _read(descriptor)
        if data:
            self._log.append(self._kinds[descriptor], data)
            self._notify()
            if not self._log.has_room:
                for paused in self._kinds:
                    self._loop.remove_reader(paused)
                self._log.when_room(self._resume)
        elif data is not None:
            del self._kinds[descriptor]
            self._close(descriptor)

    def _discard(self, descriptor: int) -> None:
        data = _read(descriptor)
        if data:
            self._loop.remove_reader(descriptor)
            again = (descriptor, self._discard, descriptor)
            self._loop.call_later(_DISCARD_PAUSE_SECONDS, self._loop.add_reader, *again)
        elif data is not None:
            self._close(descriptor)

    def _close(self, descriptor: int) -> None:
        self._loop.remove_reader(descriptor)
        os.close(descriptor)


class Input:
    """Writes to a process, one call's data at a time and in the order of the calls."""

    def __init__(self, descriptor: int, is_terminal: bool) -> None:
        self._descriptor = descriptor
        self._is_terminal = is_terminal
        self._turn = asyncio.Lock()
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
            async with self._turn:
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


def _read(descriptor: int) -> bytes | None:
    """Gives None if there is nothing yet, and no bytes at the end."""
    try:
        return os.read(descriptor, _READ_BYTES)
    except BlockingIOError:
        return None
    except OSError:
        # A terminal's end is EIO.
        return b""


def _buffered(descriptor: int) -> int:
    return int.from_bytes(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)), "little")
