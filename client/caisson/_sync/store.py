# Generated from _async/store.py by tools/sync_sdk.py. Do not edit.
"""`client.store`: the store as a whole. It needs an admin's key of the root scope."""

from collections.abc import Callable
from contextlib import closing

from google.protobuf.message import Message

from caisson._model.convert import to_record
from caisson._sync.transport import Resource
from caisson.records.store import StoreOutcome, StoreProgress
from caisson_proto.api.v1 import store_pb2 as pb

OnProgress = Callable[[StoreProgress], object]


class Store(Resource):
    def verify(self, on_progress: OnProgress | None = None) -> StoreOutcome:
        """Reads and authenticates all that is stored. It is whole if `damage` is empty."""
        return self._follow(pb.VerifyStoreRequest(), pb.VerifyStoreResponse, on_progress)

    def upgrade(self, on_progress: OnProgress | None = None) -> StoreOutcome:
        """Encrypts what earlier releases stored, but for what `damage` names."""
        return self._follow(pb.UpgradeStoreRequest(), pb.UpgradeStoreResponse, on_progress)

    def _follow(
        self,
        request: Message,
        reply_type: type[pb.VerifyStoreResponse] | type[pb.UpgradeStoreResponse],
        on_progress: OnProgress | None,
    ) -> StoreOutcome:
        progress, damage = to_record(StoreProgress, pb.StoreProgress()), []
        with closing(self._transport.stream(request, reply_type)) as replies:
            for reply in replies:
                so_far = to_record(StoreOutcome, reply)
                progress = so_far.progress
                damage += so_far.damage
                if on_progress:
                    on_progress(progress)
        return StoreOutcome(progress=progress, damage=damage)
