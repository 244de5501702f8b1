"""`client.snapshots`. A snapshot is made by `box.snapshot()`."""

import builtins
from contextlib import suppress
from datetime import UTC, datetime

from caisson import errors
from caisson._async.transport import AsyncResource
from caisson._inputs import arguments
from caisson._model import pruning
from caisson._model.convert import to_record
from caisson._model.units import Duration, seconds
from caisson.records import Snapshot
from caisson_proto.api.v1 import snapshot_pb2 as pb


class AsyncSnapshots(AsyncResource):
    async def delete(self, snapshot: str | Snapshot) -> None:
        """Deletes a snapshot, by name or id. Sandboxes that were started from it go on."""
        reference = snapshot if isinstance(snapshot, str) else snapshot.id
        request = pb.DeleteSnapshotRequest(snapshot=reference)
        await self._transport.call(request, pb.DeleteSnapshotResponse)

    async def list(
        self, sandbox_id: str | None = None, *, limit: int | None = None
    ) -> list[Snapshot]:
        """All snapshots, or one sandbox's, newest first."""
        request = pb.ListSnapshotsRequest(sandbox_id=sandbox_id or "")
        snapshots = await self._transport.collect(request, pb.ListSnapshotsResponse, limit)
        return [to_record(Snapshot, snapshot) for snapshot in snapshots]

    async def prune(
        self,
        sandbox_id: str | None = None,
        *,
        older_than: Duration | None = None,
        keep: int | None = None,
        named: bool = False,
        dry_run: bool = False,
    ) -> builtins.list[Snapshot]:
        """Deletes the snapshots that pass every filter, and returns them, newest first.

        Args:
            sandbox_id: Only this sandbox's.
            older_than: Only those taken longer ago than this, such as "30d".
            keep: Spare this many of each sandbox's newest. Give this, `older_than`, or both.
            named: Also those that have a name, and so may be in use as templates.
            dry_run: Delete nothing.
        """
        age = None if older_than is None else seconds(older_than)
        if (age is None and keep is None) or age == 0 or sandbox_id == "":
            raise errors.InvalidArgumentError(
                "Say which snapshots to prune: an age above zero, how many to keep, or both. "
                "A sandbox's id, if given, cannot be empty."
            )
        keep = arguments.whole_number("keep", keep or 0, 0, 2**32)
        found = await self.list(sandbox_id)
        chosen = pruning.choose(found, datetime.now(UTC), age, keep, named)
        for snapshot in () if dry_run else chosen:
            with suppress(errors.NotFoundError):  # It has expired meanwhile.
                await self.delete(snapshot)
        return chosen
