"""The sending half of the host's connection, which the loop and the calls' threads share."""

import asyncio
import socket
import threading
from collections import deque
from collections.abc import Callable
from itertools import islice

# The kernel's limit on the buffers of one sendmsg.
_IOV_MAX = 1024
_FLAGS = socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL


class SendQueue:
    def __init__(self, connected: socket.socket, on_broken: Callable[[], None]) -> None:
        self._socket = connected
        self._on_broken = on_broken
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        # The streams' windows bound this.
        self._outgoing: deque[bytes | memoryview] = deque()
        self._flush_due = False
        self._awaiting_room = False
        self._broken = False
        self._closed = False

    def write(self, *parts: bytes, at_once: bool = False) -> None:
        """Unless `at_once`, the frames of one turn of the loop share a system call."""
        with self._lock:
            if self._closed:
                return
            self._outgoing.extend(filter(None, parts))
            if self._flush_due or self._awaiting_room:
                return
            if not at_once:
                self._flush_due = True
                self._loop.call_soon(self.flush)
                return
            self._send()
            if self._outgoing:
                self._flush_due = True
                self._loop.call_soon_threadsafe(self.flush)

    def hold(self) -> None:
        """Keeps what is written until `flush`, which the caller must call before it yields."""
        with self._lock:
            self._flush_due = True

    def flush(self) -> None:
        with self._lock:
            self._flush_due = False
            if not self._outgoing:
                return
            self._send()
            if self._outgoing and not self._awaiting_room:
                self._loop.add_writer(self._socket.fileno(), self.flush)
            elif self._awaiting_room and not self._outgoing:
                self._loop.remove_writer(self._socket.fileno())
            self._awaiting_room = bool(self._outgoing)
        if self._broken:
            self._on_broken()

    def close(self) -> None:
        """After this, no thread uses the socket."""
        with self._lock:
            self._closed = True
            self._outgoing.clear()
        self._loop.remove_writer(self._socket.fileno())
        # The cycle would keep the connection's buffers until a collection.
        self._on_broken = lambda: None

    def _send(self) -> None:
        try:
            sent = self._socket.sendmsg(list(islice(self._outgoing, _IOV_MAX)), (), _FLAGS)
        except BlockingIOError:
            return
        except OSError:
            self._broken = True
            return
        while sent > 0:
            first = self._outgoing.popleft()
            if sent < len(first):
                self._outgoing.appendleft(memoryview(first)[sent:])
            sent -= len(first)
