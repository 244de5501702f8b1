"""Follows a command through a suspend, by attaching to it again where its stream was cut."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from caisson_lib.errors import CaissonError, Reason
from caisson_proto.api.v1 import process_pb2 as pb


def follows_command(request: object) -> bool:
    if isinstance(request, pb.StartProcessRequest):
        return not request.detach
    return isinstance(request, pb.AttachProcessRequest)


async def reattaching(
    request: pb.StartProcessRequest | pb.AttachProcessRequest,
    open_stream: Callable[[Any], AsyncGenerator[Any, None]],
) -> AsyncGenerator[Any, None]:
    """Only after a stream that had begun, so that a worker which is away ends the call."""
    starts = isinstance(request, pb.StartProcessRequest)
    kind = pb.StartProcessResponse if starts else pb.AttachProcessResponse
    again = pb.AttachProcessRequest(sandbox_id=request.sandbox_id, stall_ms=request.stall_ms)
    while True:
        last = None
        try:
            async with aclosing(open_stream(request)) as responses:
                async for response in responses:
                    last = event = response.event
                    again.offset = event.offset
                    if not event.HasField("started"):
                        yield response if isinstance(response, kind) else kind(event=event)
                    elif request is not again:
                        again.pid = event.started
                        yield response
            return
        except CaissonError as error:
            if error.reason != Reason.NOT_RESIDENT or last is None:
                raise
            if last.HasField("exited"):
                return
        request = again
