"""A TCP connection, in the clear or under TLS, that reads at most one chunk ahead.

asyncio's transports cannot start TLS on bytes that were already read, and their buffers have a
fixed size. Here a stalled connection holds one chunk each way, sized by the sandbox's share.
"""

import asyncio
import socket
import struct
from collections.abc import Callable
from contextlib import suppress

from caisson_netgw.io.fair_share import FairShare
from caisson_netgw.io.tls import SCRATCH, Tls

_READS_BETWEEN_PAUSES = 4
_LINGER_SECONDS = 10
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
_END_ON_CLOSE = struct.pack("ii", 0, 0)


class Stream:
    def __init__(
        self, connected: socket.socket, share: FairShare, *, to_host: bool = False
    ) -> None:
        connected.setblocking(False)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # If netgw dies, the peer must not take what it has had for the whole.
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self.tls: Tls | None = None
        # Whether the peer has stopped sending, and what to call when it does.
        self.ended = False
        self.on_end: Callable[[], None] | None = None
        self.bytes_sent = 0
        self._socket = connected
        self._descriptor = connected.fileno()
        self.share = share
        self._to_host = to_host
        self._loop = asyncio.get_running_loop()
        self._received = b""
        self._read_error: Exception | None = None
        self._reader: asyncio.Future[None] | None = None
        self._watching = False
        self._has_turn = False
        self._unpaused_reads = 0
        self._unsent = bytearray()
        self._write_error: OSError | None = None
        self._drained = asyncio.Event()
        share.sockets += 1
        self._watch()

    @property
    def ready(self) -> bool:
        """Whether `read` has its answer already."""
        return bool(self._received) or self.ended

    @property
    def chose_http2(self) -> bool:
        return self.tls is not None and self.tls.chose_http2

    @property
    def backlog(self) -> int:
        return len(self._unsent)

    async def wait_ready(self) -> None:
        while not self._received and not self.ended:
            self._unpaused_reads = 0
            self._watch()
            self._reader = self._loop.create_future()
            await self._reader

    async def read(self) -> bytes:
        """The next bytes, or none at the end."""
        if self._received:
            # A chunk can hold thousands of tiny messages, and others are waiting.
            self._unpaused_reads += 1
            if self._unpaused_reads % _READS_BETWEEN_PAUSES == 0:
                await asyncio.sleep(0)
        else:
            await self.wait_ready()
        data, self._received = self._received, b""
        if not data and self._read_error:
            raise self._read_error
        if not self.ended:
            self._watch()
        return data

    def unread(self, data: bytes) -> None:
        self._received = data + self._received

    def interrupt(self, error: Exception) -> None:
        """Makes reads raise."""
        self._received = b""
        self._end(error)

    def send(self, data: bytes) -> None:
        """Never waits: `drain` before sending more."""
        self._transmit(self.tls.encrypt(data) if self.tls else data)
        if self._write_error:
            raise self._write_error

    async def drain(self) -> None:
        while self._unsent:
            self._drained.clear()
            await self._drained.wait()
        if self._write_error:
            raise self._write_error

    async def start_tls(self, tls: Tls) -> None:
        while True:
            try:
                if tls.handshake():
                    break
            finally:
                self._transmit(tls.encrypt(b""))
            await self.drain()
            if not (data := await self.read()):
                raise ConnectionResetError("closed during the TLS handshake")
            tls.receive(data)
        self.tls = tls
        self._received = self._decrypt(tls, self._received)

    async def send_end(self) -> None:
        """Tells the peer that nothing more will come."""
        self._notify_close()
        await self.drain()
        self._socket.shutdown(socket.SHUT_WR)

    async def linger(self) -> None:
        """Waits for the peer to close, since closing on unread bytes would reset the last reply."""
        await self.send_end()
        self.tls = self.on_end = None
        with suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while await self.read():
                    pass

    def close(self, *, reset: bool = False) -> None:
        if self._socket.fileno() < 0:
            return
        if not reset:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _END_ON_CLOSE)
            self._notify_close()
        self.tls = self.on_end = None
        self.interrupt(ConnectionAbortedError("closed"))
        self._fail_writes(ConnectionAbortedError("closed"))
        self._socket.close()
        self.share.sockets -= 1

    def _notify_close(self) -> None:
        if self.tls:
            self.tls.send_close_notify()
            self._transmit(self.tls.encrypt(b""))

    def _watch(self) -> None:
        if not self._watching:
            self._watching = True
            self._loop.add_reader(self._descriptor, self._readable)

    def _unwatch(self) -> None:
        if self._watching:
            self._watching = False
            self._loop.remove_reader(self._descriptor)

    def _readable(self) -> None:
        if self._received:
            self._unwatch()
        elif not self._has_turn:
            self._has_turn = True
            self.share.take_turn(self._receive)

    def _receive(self) -> None:
        self._has_turn = False
        if self.ended:
            return
        most = self.share.download_chunk if self._to_host else self.share.chunk
        try:
            size = self._socket.recv_into(SCRATCH, most)
            if not size:
                self._end(None)
            elif self.tls:
                self._received += self._decrypt(self.tls, SCRATCH[:size])
            else:
                self._received += bytes(SCRATCH[:size])
        except BlockingIOError:
            return
        except OSError as error:
            self._end(error)
        if self._received:
            self._wake()

    def _decrypt(self, tls: Tls, data: bytes | memoryview) -> bytes:
        records: list[bytes] = []
        tls.receive(data)
        try:
            if tls.decrypt(records):
                self._end(None)
        except OSError as error:
            self._end(error)
        if not records:
            # A message of TLS itself may want an answer.
            self._transmit(tls.encrypt(b""))
        return b"".join(records)

    def _end(self, error: Exception | None) -> None:
        self.ended = True
        self._read_error = self._read_error or error
        self._unwatch()
        self._wake()
        on_end, self.on_end = self.on_end, None
        if on_end:
            on_end()

    def _wake(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    def _transmit(self, data: bytes | memoryview) -> None:
        if self._unsent:
            self._unsent += data
        elif data and not self._write_error:
            sent = self._send_some(data)
            if sent < len(data) and not self._write_error:
                self._unsent += memoryview(data)[sent:]
                self._loop.add_writer(self._descriptor, self._writable)

    def _writable(self) -> None:
        sent = self._send_some(self._unsent)
        del self._unsent[:sent]
        if not self._unsent:
            self._loop.remove_writer(self._descriptor)
            self._drained.set()

    def _send_some(self, data: bytes | bytearray | memoryview) -> int:
        try:
            sent = self._socket.send(data)
        except BlockingIOError:
            return 0
        except OSError as error:
            self._fail_writes(error)
            return 0
        self.bytes_sent += sent
        return sent

    def _fail_writes(self, error: OSError) -> None:
        self._write_error = self._write_error or error
        if self._unsent:
            self._unsent = bytearray()
            self._loop.remove_writer(self._descriptor)
        self._drained.set()
