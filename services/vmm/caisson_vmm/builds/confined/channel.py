"""Messages between the vmm and a confined process: a few fields, bytes and perhaps a descriptor."""

import json
import os
import socket
import struct
from dataclasses import dataclass, field
from typing import Any

from caisson_lib.base.descriptors import readable, writable

# A document of 4 MiB, in which every character is escaped twice over.
MAX_BYTES = 32 << 20
MAX_ERROR_CHARACTERS = 4096
_MAX_FIELDS_BYTES = 1 << 20
_LENGTHS = struct.Struct("!II")


@dataclass(frozen=True)
class Message:
    fields: dict[str, Any] = field(default_factory=dict)
    data: bytes = b""
    descriptor: int | None = None


class Channel:
    """Each method raises ConnectionError once the other end has gone, or breaks the format."""

    def __init__(self, connected: socket.socket, takes_descriptors: bool = False) -> None:
        connected.setblocking(False)
        self._socket = connected
        self._takes_descriptors = takes_descriptors

    def close(self) -> None:
        self._socket.close()

    async def send(self, message: Message) -> None:
        fields = json.dumps(message.fields).encode() if message.fields else b""
        left = memoryview(_LENGTHS.pack(len(fields), len(message.data)) + fields + message.data)
        descriptors = [] if message.descriptor is None else [message.descriptor]
        while left:
            try:
                if descriptors:
                    left, descriptors = (
                        left[socket.send_fds(self._socket, [left], descriptors) :],
                        [],
                    )
                else:
                    left = left[self._socket.send(left) :]
            except BlockingIOError:
                await writable(self._socket.fileno())

    async def receive(self) -> Message:
        descriptors: list[int] = []
        lengths = await self._read(_LENGTHS.size, descriptors)
        fields_length, data_length = _LENGTHS.unpack(lengths)
        if fields_length > _MAX_FIELDS_BYTES or data_length > MAX_BYTES:
            raise ConnectionError("a message is too long")
        text, data = [await self._read(n, descriptors) for n in (fields_length, data_length)]
        try:
            fields = json.loads(text) if text else {}
        except (ValueError, RecursionError):
            fields = None
        if not isinstance(fields, dict):
            raise ConnectionError("a message is malformed")
        return Message(fields, data, *descriptors[:1])

    async def receive_descriptor(self) -> int:
        """One that comes with a single byte."""
        await readable(self._socket.fileno())
        if not (received := socket.recv_fds(self._socket, 1, 1)[1]):
            raise ConnectionResetError
        os.set_inheritable(received[0], False)
        return received[0]

    async def _read(self, count: int, descriptors: list[int]) -> bytes:
        pieces = []
        while count:
            try:
                if self._takes_descriptors:
                    piece, received, _, _ = socket.recv_fds(self._socket, count, 1)
                    descriptors += received
                else:
                    piece = self._socket.recv(min(count, 1 << 20))
            except BlockingIOError:
                await readable(self._socket.fileno())
                continue
            if not piece:
                raise ConnectionResetError
            pieces.append(piece)
            count -= len(piece)
        return b"".join(pieces)
