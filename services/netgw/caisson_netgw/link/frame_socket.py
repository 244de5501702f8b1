"""Frames, and the descriptors that go with them, on a Unix socket."""

import asyncio
import os
import socket
from collections import deque
from collections.abc import Callable, Sequence

from caisson_netgw.link.frames import BadFrame, Frame, take_frame

_CHUNK = 256 << 10
_MAX_DESCRIPTORS = 3
# Past this, the peer is taken to read nothing.
_MAX_UNSENT = 256 << 20


class FrameSocket:
    def __init__(
        self,
        connected: socket.socket,
        on_frame: Callable[[Frame, list[int]], None],
        on_close: Callable[[], None],
        *,
        takes_descriptors: bool,
    ) -> None:
        """`on_frame` owns the descriptors, and raises `BadFrame` to end the link."""
        connected.setblocking(False)
        self.closed = False
        self._socket = connected
        self._on_frame = on_frame
        self._on_close = on_close
        self._takes_descriptors = takes_descriptors
        self._loop = asyncio.get_running_loop()
        self._received = bytearray()
        self._descriptors: deque[int] = deque()
        # Descriptors travel with the first byte of their piece.
        self._unsent: deque[tuple[bytearray, list[int]]] = deque()
        self._unsent_size = 0
        self._reading = self._blocked = False
        self.set_reading(True)

    def set_reading(self, reading: bool) -> None:
        if reading != self._reading and not self.closed:
            self._reading = reading
            if reading:
                self._loop.add_reader(self._socket.fileno(), self._read)
            else:
                self._loop.remove_reader(self._socket.fileno())

    def send(self, frame: Frame, descriptors: Sequence[int] = ()) -> None:
        """Takes the descriptors over. All that one pass of the loop sends goes in one write."""
        if self.closed:
            return close_all(descriptors)
        data = frame.encode()
        if not self._unsent:
            self._loop.call_soon(self._write)
        if descriptors or not self._unsent or len(self._unsent[-1][0]) > _CHUNK:
            self._unsent.append((bytearray(), list(descriptors)))
        self._unsent[-1][0].extend(data)
        self._unsent_size += len(data)
        return self.close() if self._unsent_size > _MAX_UNSENT else None

    def close(self) -> None:
        if self.closed:
            return
        self.set_reading(False)
        self._set_blocked(False)
        self.closed = True
        self._socket.close()
        close_all([*self._descriptors, *(each for _, held in self._unsent for each in held)])
        self._unsent.clear()
        self._on_close()

    def _read(self) -> None:
        try:
            if self._takes_descriptors:
                data, descriptors, _, _ = socket.recv_fds(self._socket, _CHUNK, _MAX_DESCRIPTORS)
                self._descriptors.extend(descriptors)
            else:
                data = self._socket.recv(_CHUNK)  # The kernel closes any that were sent.
            self._received += data
            while not self.closed and (frame := take_frame(self._received)):
                if frame.descriptors > len(self._descriptors):
                    raise BadFrame("a frame lacks its descriptors")
                self._on_frame(
                    frame, [self._descriptors.popleft() for _ in range(frame.descriptors)]
                )
        except BlockingIOError:
            return
        except (OSError, BadFrame):
            data = b""
        if not data:
            self.close()

    def _write(self) -> None:
        try:
            while self._unsent:
                data, descriptors = self._unsent[0]
                if descriptors:
                    sent = socket.send_fds(self._socket, [data], descriptors)
                    close_all(descriptors)
                    descriptors.clear()
                else:
                    sent = self._socket.send(data)
                self._unsent_size -= sent
                del data[:sent]
                if not data:
                    self._unsent.popleft()
        except BlockingIOError:
            pass
        except OSError:
            self.close()
        self._set_blocked(bool(self._unsent))

    def _set_blocked(self, blocked: bool) -> None:
        if blocked != self._blocked:
            self._blocked = blocked
            if blocked:
                self._loop.add_writer(self._socket.fileno(), self._write)
            else:
                self._loop.remove_writer(self._socket.fileno())


def close_all(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
