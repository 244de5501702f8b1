"""One request's response in the sandbox's recordings, which the vmm keeps."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from caisson_lib.base.errors import CaissonError, Reason
from caisson_netgw.policy.refusal import Refusal, failed
from caisson_netgw.sandbox.state import SandboxState
from caisson_proto.api.v1.audit_pb2 import AUDIT_OUTCOME_LIMITED
from caisson_proto.vmm.v1 import response_pb2 as pb
from caisson_proto.vmm.v1.response_pb2_grpc import ResponseServiceStub

if TYPE_CHECKING:
    from caisson_proto.vmm.v1.response_pb2_grpc import ResponseServiceAsyncStub

_WRITE_BYTES = 512 * 1024
# For another worker's download, or for the head of one here.
_WAIT_SECONDS = 60
_FULL = (Reason.QUOTA_EXCEEDED, Reason.LIMIT_EXCEEDED, Reason.DISK_FULL)


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except CaissonError as error:
        if error.reason in _FULL:
            message = f"The response cannot be recorded. {error.message}"
            raise Refusal(AUDIT_OUTCOME_LIMITED, 507, message, "record") from None
        if error.reason in (Reason.NOT_FOUND, Reason.SNAPSHOT_CORRUPT):
            raise failed(error.message) from None
        # The cause may name the operator's hosts or bucket.
        raise failed("The gateway cannot reach the recording. Try again shortly.", 503) from None


class RecordedResponse:
    """Its methods raise `Refusal`."""

    def __init__(self, sandbox: SandboxState, keys: Sequence[bytes]) -> None:
        self._sandbox = sandbox
        self._keys = keys
        self._stub: ResponseServiceAsyncStub = ResponseServiceStub(sandbox.deps.vmm)
        self._object_id = ""

    async def open(self) -> pb.OpenResponseResponse:
        """It is BUSY only after a long wait."""
        request = pb.OpenResponseRequest(sandbox_id=self._sandbox.id, keys=self._keys)
        clock = asyncio.get_running_loop().time
        deadline = clock() + _WAIT_SECONDS
        with _refusing():
            while True:
                call = asyncio.ensure_future(self._stub.OpenResponse(request))
                try:
                    opened = await asyncio.shield(call)
                except asyncio.CancelledError:
                    call.add_done_callback(self._release_late_claim)
                    raise
                if opened.state != opened.STATE_BUSY or clock() > deadline:
                    self._object_id = opened.object_id
                    return opened

    async def read(self, offset: int, end: int | None) -> pb.ReadResponseResponse:
        """It may give nothing, while the response is being written."""
        most = self._sandbox.share.download_chunk
        request = pb.ReadResponseRequest(
            sandbox_id=self._sandbox.id,
            keys=self._keys,
            object_id=self._object_id,
            offset=offset,
            limit=most if end is None else min(most, end - offset),
        )
        with _refusing():
            return await self._stub.ReadResponse(request)

    async def write(self, head: bytes = b"", data: bytes = b"", *, last: bool = False) -> None:
        for start in range(0, len(data) or 1, _WRITE_BYTES):
            request = self._writing(head=head, data=data[start : start + _WRITE_BYTES])
            if last and start + _WRITE_BYTES >= len(data):
                request.end = request.END_COMPLETE
            with _refusing():
                await self._stub.WriteResponse(request)

    def abandon(self) -> None:
        """It does not wait, so a task that is cancelled can call it."""

        async def tell() -> None:
            with suppress(CaissonError):  # The claim lapses.
                request = self._writing()
                request.end = request.END_ABANDONED
                await self._stub.WriteResponse(request)

        self._sandbox.deps.tasks.spawn(tell())

    def _release_late_claim(self, call: "asyncio.Future[pb.OpenResponseResponse]") -> None:
        """Or a guest could hold others up by asking and leaving."""
        if call.cancelled() or call.exception():
            return
        if (opened := call.result()).state == opened.STATE_CLAIMED:
            self._object_id = opened.object_id
            self.abandon()

    def _writing(self, head: bytes = b"", data: bytes = b"") -> pb.WriteResponseRequest:
        return pb.WriteResponseRequest(
            sandbox_id=self._sandbox.id, object_id=self._object_id, head=head, data=data
        )
