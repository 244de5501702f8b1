"""One request to Firecracker's API. A VMM that a guest has taken over may answer anything."""

import asyncio
import json
from collections.abc import Mapping
from pathlib import Path

import httptools

from caisson_vmm.drivers.base import DriverError
from caisson_vmm.host.jail import short_path

MAX_REPLY_BYTES = 16384


class _Reply:
    def __init__(self) -> None:
        self.body = b""
        self.complete = False

    def on_body(self, body: bytes) -> None:
        self.body += body

    def on_message_complete(self) -> None:
        self.complete = True


async def request(socket: Path, method: str, route: str, fields: Mapping[str, object]) -> None:
    body = json.dumps(fields).encode()
    head = f"{method} {route} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n".encode()
    try:
        with short_path(socket) as path:
            reader, writer = await asyncio.open_unix_connection(path)
        try:
            writer.write(head + body)
            status, fault = await _read_reply(reader)
        finally:
            writer.close()
    except (OSError, httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
        raise DriverError(f"Firecracker did not answer {method} {route}: {error}") from None
    if status != 204:
        text = "".join(filter(str.isprintable, fault.decode(errors="replace")))[:500]
        raise DriverError(f"Firecracker refused {method} {route}: {text}")


async def _read_reply(reader: asyncio.StreamReader) -> tuple[int, bytes]:
    reply = _Reply()
    parser = httptools.HttpResponseParser(reply)
    left = MAX_REPLY_BYTES
    while not reply.complete:
        if not (data := await reader.read(left)):
            raise ConnectionError("its reply was cut short" if left else "its reply is too long")
        left -= len(data)
        parser.feed_data(data)
    return parser.get_status_code(), reply.body
