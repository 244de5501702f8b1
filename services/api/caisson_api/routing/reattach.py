"""Follows a started command through a suspend, by attaching to it where its stream was cut.

A caller who attached does that itself, once it reads on. Its stream may be open and unread, and
must then not wake the sandbox.
"""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1 import process_pb2 as pb


def follows_command(request: object) -> bool:
    return isinstance(request, pb.StartProcessRequest) and not request.detach


async def reattaching(
    start: pb.StartProcessRequest, open_stream: Callable[[Any], AsyncGenerator[Any, None]]
) -> AsyncGenerator[pb.StartProcessResponse, None]:
    """Only after a stream that had begun, so that a worker which is down ends the call."""
    again = pb.AttachProcessRequest(sandbox_id=start.sandbox_id, stall_ms=start.stall_ms)
    first = True
    while True:
        event = None
        try:
            async with aclosing(open_stream(start if first else again)) as responses:
                async for response in responses:
                    event = response.event
                    again.pid, again.offset = again.pid or event.started, event.offset
                    if first:
                        yield response
                    elif not event.HasField("started"):
                        yield pb.StartProcessResponse(event=event)
            return
        except CaissonError as error:
            if error.reason != Reason.NOT_RESIDENT or event is None:
                raise
            if event.HasField("exited"):
                return
        first = False
