# Generated from _async/recordings.py by tools/sync_sdk.py. Do not edit.
"""`client.recordings`: what sandboxes and builds fetched with `record=NAME`."""

from caisson._model.convert import to_record
from caisson._sync.transport import Resource
from caisson.records.store import Recording
from caisson_proto.api.v1 import recording_pb2 as pb


class Recordings(Resource):
    def delete(self, recording: str | Recording) -> None:
        """Deletes a recording. Sandboxes that still replay it miss from then on."""
        name = recording if isinstance(recording, str) else recording.id
        self._transport.call(pb.DeleteRecordingRequest(name=name), pb.DeleteRecordingResponse)

    def list(self, *, limit: int | None = None) -> list[Recording]:
        """Recordings, newest first."""
        recordings = self._transport.collect(
            pb.ListRecordingsRequest(), pb.ListRecordingsResponse, limit
        )
        return [to_record(Recording, recording) for recording in recordings]
