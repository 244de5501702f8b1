"""The framing of Connect's streams: a byte of flags, a big-endian length, and JSON. No I/O."""

import json
import struct
from collections.abc import Iterator
from typing import Any

from caisson_api.frontends.e2b.errors import E2bError
from caisson_api.http.exchange import MAX_JSON_BYTES
from caisson_api.model.http_status import BodyTooLargeError

MESSAGE, END = 0, 2
_HEAD = struct.Struct(">BI")


def encode(document: dict[str, Any], flags: int = MESSAGE) -> bytes:
    payload = json.dumps(document).encode()
    return _HEAD.pack(flags, len(payload)) + payload


class Decoder:
    """For requests, which have plain messages only."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[bytes]:
        self._buffer += data
        while len(self._buffer) >= _HEAD.size:
            flags, length = _HEAD.unpack_from(self._buffer)
            if flags != MESSAGE:
                raise E2bError(400, "Send each message uncompressed, in a Connect envelope.")
            if length > MAX_JSON_BYTES:
                raise BodyTooLargeError(MAX_JSON_BYTES)
            end = _HEAD.size + length
            if len(self._buffer) < end:
                return
            payload = bytes(self._buffer[_HEAD.size : end])
            del self._buffer[:end]
            yield payload

    def finish(self) -> None:
        if self._buffer:
            raise E2bError(400, "The request ends in the middle of a message.")
