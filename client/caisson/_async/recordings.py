"""`client.recordings`: what sandboxes and builds fetched with `record=NAME`."""

from caisson._async.transport import AsyncResource
from caisson._model.convert import to_record
from caisson.records.store import Recording
from caisson_proto.api.v1 import recording_pb2 as pb


class AsyncRecordings(AsyncResource):
    async def delete(self, recording: str | Recording) -> None:
        """Deletes a recording. Sandboxes that still replay it miss from then on."""
        name = recording if isinstance(recording, str) else recording.id
        await self._transport.call(pb.DeleteRecordingRequest(name=name), pb.DeleteRecordingResponse)

    async def list(self, *, limit: int | None = None) -> list[Recording]:
        """Recordings, newest first."""
        recordings = await self._transport.collect(
            pb.ListRecordingsRequest(), pb.ListRecordingsResponse, limit
        )
        return [to_record(Recording, recording) for recording in recordings]
