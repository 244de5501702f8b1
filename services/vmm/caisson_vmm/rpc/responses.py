"""ResponseService."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.vmm.v1 import response_pb2 as pb
from caisson_vmm.model.errors import CorruptError, storage_errors
from caisson_vmm.worker.responses import Responses


@contextmanager
def _errors() -> Iterator[None]:
    with storage_errors("record the response"):
        try:
            yield
        except CorruptError:
            raise CaissonError(
                Reason.SNAPSHOT_CORRUPT,
                "The recording is damaged, or has just been deleted. `caisson store verify` tells.",
            ) from None


@dataclass
class ResponseServicer:
    responses: Responses

    async def OpenResponse(self, request: pb.OpenResponseRequest) -> pb.OpenResponseResponse:
        with _errors():
            return await self.responses.open(request.sandbox_id, request.keys)

    async def ReadResponse(self, request: pb.ReadResponseRequest) -> pb.ReadResponseResponse:
        with _errors():
            return await self.responses.read(
                request.sandbox_id, request.keys, request.object_id, request.offset, request.limit
            )

    async def WriteResponse(self, request: pb.WriteResponseRequest) -> pb.WriteResponseResponse:
        claim = request.sandbox_id, request.object_id
        with _errors():
            if request.end == request.END_ABANDONED:
                await self.responses.abandon(*claim)
            else:
                last = request.end == request.END_COMPLETE
                await self.responses.write(*claim, request.head, request.data, last=last)
        return pb.WriteResponseResponse()
