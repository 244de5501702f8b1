"""`client.volumes`: named disks that outlive sandboxes."""

from caisson._async.transport import AsyncResource
from caisson._model.convert import to_record
from caisson._model.units import Size, mebibytes
from caisson.errors import InvalidArgumentError
from caisson.records import Volume
from caisson_proto.api.v1 import volume_pb2 as pb


class AsyncVolumes(AsyncResource):
    async def create(self, name: str, *, size: Size | None = None) -> Volume:
        """Makes an empty volume, by default of 1 GiB. Only what is written takes space."""
        size_mib = 0 if size is None else mebibytes(size)
        if size_mib >= 2**32:
            raise InvalidArgumentError(f"No volume can hold {size}. A bare number is in MiB.")
        request = pb.CreateVolumeRequest(name=name, size_mib=size_mib)
        reply = await self._transport.call(request, pb.CreateVolumeResponse)
        return to_record(Volume, reply.volume)

    async def save(self, volume: str | Volume) -> None:
        """Stores what its writer has written so far, for new readers. No rollback undoes that."""
        request = pb.SaveVolumeRequest(name=volume if isinstance(volume, str) else volume.name)
        await self._transport.call(request, pb.SaveVolumeResponse)

    async def delete(self, volume: str | Volume) -> None:
        """Deletes a volume that no sandbox has attached."""
        request = pb.DeleteVolumeRequest(name=volume if isinstance(volume, str) else volume.name)
        await self._transport.call(request, pb.DeleteVolumeResponse)

    async def list(self, *, limit: int | None = None) -> list[Volume]:
        """Volumes, newest first."""
        volumes = await self._transport.collect(
            pb.ListVolumesRequest(), pb.ListVolumesResponse, limit
        )
        return [to_record(Volume, volume) for volume in volumes]
