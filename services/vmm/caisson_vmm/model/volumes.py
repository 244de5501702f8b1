"""Which volumes a new machine has, and in which drive slots."""

from collections.abc import Sequence

from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.vmm.v1.machine_pb2 import AttachedVolume
from caisson_proto.vmm.v1.storage_pb2 import MachineSpec

MAX_VOLUMES = 4


def with_volumes(
    spec: MachineSpec, volumes: Sequence[AttachedVolume], cold: bool = False
) -> MachineSpec:
    """The spec with these volumes too. One that it has already stays, unless it is booted."""
    result = MachineSpec()
    result.CopyFrom(spec)
    mounted = {volume.path: volume for volume in result.volumes}
    for volume in volumes:
        if volume.path not in mounted:
            result.volumes.append(volume)
        elif cold:
            mounted[volume.path].CopyFrom(volume)
        elif volume.read_only != mounted[volume.path].read_only:
            raise CaissonError(
                Reason.INVALID_ARGUMENT,
                f"The snapshot has a volume at {volume.path} already. Choose another path.",
            )
    if len(result.volumes) > MAX_VOLUMES:
        raise CaissonError(
            Reason.LIMIT_EXCEEDED,
            f"A sandbox can have {MAX_VOLUMES} volumes, counting its snapshot's.",
        )
    return result
