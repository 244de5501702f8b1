"""RecordingService, for users, and ClaimService, for workers."""

from dataclasses import dataclass

from caisson_lib.database import Database
from caisson_lib.rpc.caller import current_caller
from caisson_proto.api.v1 import recording_pb2 as pb
from caisson_proto.scheduler.v1 import claim_pb2
from caisson_proto.scheduler.v1.claim_pb2 import (
    RESPONSE_STATE_CLAIMED,
    RESPONSE_STATE_MISSING,
    RESPONSE_STATE_PENDING,
    RESPONSE_STATE_STORED,
    FindResponseResponse,
)
from caisson_scheduler.db import recordings
from caisson_scheduler.model.paging import Page


@dataclass
class RecordingServicer:
    database: Database

    async def ListRecordings(self, request: pb.ListRecordingsRequest) -> pb.ListRecordingsResponse:
        page = Page.asked(request.page_size, request.page_token)
        found = await self.database.query(recordings.page, current_caller().scope, page)
        shown, token = page.cut(found)
        return pb.ListRecordingsResponse(recordings=shown, next_page_token=token)

    async def DeleteRecording(
        self, request: pb.DeleteRecordingRequest
    ) -> pb.DeleteRecordingResponse:
        await self.database.query(recordings.delete, request.name, current_caller().scope)
        return pb.DeleteRecordingResponse()


@dataclass
class ClaimServicer:
    """The server has checked that `worker_id` is the name in the caller's certificate."""

    database: Database

    async def FindResponse(self, request: claim_pb2.FindResponseRequest) -> FindResponseResponse:
        sandbox_id, keys = request.sandbox_id, list(request.keys)
        async with self.database.connection() as connection:
            use = await recordings.use_of(connection, sandbox_id, request.worker_id)
            found = await recordings.find(connection, use, keys)
        if found:
            state = RESPONSE_STATE_STORED if found.stored else RESPONSE_STATE_PENDING
            return FindResponseResponse(state=state, object_id=found.object_id)
        if not (request.claim and use.record):
            return FindResponseResponse(state=RESPONSE_STATE_MISSING)
        async with self.database.transaction() as connection:
            object_id = await recordings.claim(connection, use, keys[-1], sandbox_id)
        state = RESPONSE_STATE_CLAIMED if object_id else RESPONSE_STATE_PENDING
        return FindResponseResponse(state=state, object_id=object_id or "")

    async def UpdateClaim(
        self, request: claim_pb2.UpdateClaimRequest
    ) -> claim_pb2.UpdateClaimResponse:
        claim = request.object_id, request.sandbox_id
        async with self.database.transaction() as connection:
            await recordings.use_of(connection, request.sandbox_id, request.worker_id)
            if request.state == RESPONSE_STATE_MISSING:
                await recordings.give_up(connection, *claim)
            else:
                stored = request.state == RESPONSE_STATE_STORED
                await recordings.renew(connection, *claim, request.size_bytes, stored)
        return claim_pb2.UpdateClaimResponse()
