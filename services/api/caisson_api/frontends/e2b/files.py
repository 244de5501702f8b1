"""What a sandbox's files and a volume's have in common: bytes and listings, in bounded memory."""

import json
import posixpath
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable
from contextlib import aclosing
from typing import Annotated, Any

from pydantic import Field

from caisson_api.http.exchange import BYTES, Exchange
from caisson_api.routing.router import Router
from caisson_lib.rpc.validation import validate
from caisson_proto.api.v1 import file_pb2 as pb

Uint32 = Annotated[int, Field(ge=0, lt=2**32)]
_MESSAGE_BYTES = 256 * 1024


def naming(info: pb.FileInfo) -> dict[str, Any]:
    path = posixpath.normpath(info.path)
    return {"name": posixpath.basename(path) or "/", "path": path}


async def upload(
    router: Router,
    first: pb.WriteFileRequest,
    content: AsyncIterable[bytes],
    sync: Callable[[], Awaitable[pb.WriteSync.ValueType]] | None = None,
) -> pb.FileInfo:
    """`sync` is asked once the content has ended."""
    validate(first)

    async def messages() -> AsyncGenerator[pb.WriteFileRequest, None]:
        message, pending = first, bytearray()
        async for data in content:
            pending += data
            while len(pending) > _MESSAGE_BYTES:
                message.data = bytes(pending[:_MESSAGE_BYTES])
                del pending[:_MESSAGE_BYTES]
                yield message
                message = pb.WriteFileRequest()
        message.data, message.last = bytes(pending), True
        if sync:
            message.sync = await sync()
        yield message

    async with aclosing(messages()) as requests:
        written: pb.WriteFileResponse = await router.client_stream(requests)
    return written.info


async def download(router: Router, request: pb.ReadFileRequest, exchange: Exchange) -> None:
    """Leaves the reply for the caller to end. The request's body must have been read."""
    async with exchange.while_connected(), aclosing(router.server_stream(request)) as responses:
        async for response in responses:
            await exchange.write(BYTES, response.data)


async def listing(
    router: Router,
    request: pb.ListFilesRequest,
    entry: Callable[[pb.FileInfo], dict[str, Any] | None],
    opening: bytes = b"",
) -> AsyncGenerator[bytes, None]:
    """A JSON array in pieces. None comes before the folder is known to exist."""
    opening += b"["
    separator = b""
    async with aclosing(router.server_stream(request)) as responses:
        async for response in responses:
            if entries := list(filter(None, map(entry, response.entries))):
                yield opening + separator + json.dumps(entries).encode()[1:-1]
                opening, separator = b"", b","
    yield opening + b"]"
