"""`client.queue`: the calls that wait for room or for a quota."""

from collections.abc import AsyncGenerator, Callable
from contextlib import asynccontextmanager
from typing import TypeAlias

from caisson import errors
from caisson._async import runtime
from caisson._async.progress import show
from caisson._async.transport import AsyncResource
from caisson._model.convert import to_record
from caisson._model.rest import Reply
from caisson.records.queue import WaitingCall
from caisson_proto.api.v1 import sandbox_pb2 as pb

OnProgress: TypeAlias = Callable[[str], object] | None
_Request: TypeAlias = (
    pb.CreateSandboxRequest
    | pb.ForkSandboxRequest
    | pb.ResizeSandboxRequest
    | pb.ResumeSandboxRequest
    | pb.RollbackSandboxRequest
)

# Between looks at the queue. The last is repeated.
_PAUSES = (1, 2, 4, 8, 15)
_LOOK_SECONDS = 10


class AsyncQueue(AsyncResource):
    async def list(self) -> list[WaitingCall]:
        """Those of the key's scope and below it, in the order of their turns."""
        reply = await self._transport.call(pb.ListQueueRequest(), pb.ListQueueResponse)
        return [to_record(WaitingCall, call) for call in reply.calls]

    async def _call(
        self, request: _Request, reply_type: type[Reply], on_progress: OnProgress
    ) -> Reply:
        """Makes a call that may have to wait its turn, and says so if it does."""
        self._transport.retry(request)  # Gives it its key.
        if isinstance(request, pb.CreateSandboxRequest | pb.ForkSandboxRequest):
            own = pb.ListQueueRequest(call_key=request.idempotency_key)
        else:
            own = pb.ListQueueRequest(sandbox_id=request.sandbox_id)
        async with self._announcing(own, on_progress):
            return await self._transport.call(request, reply_type, more_time=request.wait_seconds)

    @asynccontextmanager
    async def _waking(
        self, sandbox_id: str, state: str, on_progress: OnProgress = None
    ) -> AsyncGenerator[None, None]:
        """For work in a sandbox that was last seen in `state`, which may first have to wake it."""
        if state != "suspended":
            yield
            return
        async with self._announcing(pb.ListQueueRequest(sandbox_id=sandbox_id), on_progress, True):
            yield

    @asynccontextmanager
    async def _announcing(
        self, own: pb.ListQueueRequest, on_progress: OnProgress, only_at_first: bool = False
    ) -> AsyncGenerator[None, None]:
        brief, said, ended = self._transport.with_timeout(_LOOK_SECONDS), "", False

        async def look() -> bool:
            nonlocal said
            try:
                calls = (await brief.call(own, pb.ListQueueResponse)).calls
            except errors.CaissonError:
                return not only_at_first
            if calls and not ended and (line := _describe(calls[0])) != said:
                said = line
                await runtime.notify(on_progress or show, line)
            return bool(calls) or not only_at_first

        async with runtime.repeating(look, _PAUSES):
            try:
                yield
            finally:
                ended = True


def _describe(call: pb.WaitingCall) -> str:
    what = "the scope's quota" if call.waits_for == "quota" else "room on a worker"
    if not call.ahead:
        return f"Waiting for {what}; this call is next."
    return f"Waiting for {what}, behind {call.ahead} other call{'s' * (call.ahead > 1)}."
