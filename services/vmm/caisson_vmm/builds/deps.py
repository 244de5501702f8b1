"""What builds use of the vmm."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from caisson_lib.base.locks import Locks
from caisson_lib.settings import Settings
from caisson_proto.netgw.v1.network_pb2 import ResolveHostRequest
from caisson_proto.scheduler.v1.fleet_pb2 import ResolveTemplateRequest, ResolveTemplateResponse
from caisson_vmm.builds.scratch import Scratch
from caisson_vmm.images.catalogue import Images
from caisson_vmm.machines.manager import MachineManager
from caisson_vmm.machines.networks import Networks
from caisson_vmm.store.objects import Objects


@dataclass(frozen=True)
class BuildDeps:
    settings: Settings
    images: Images
    objects: Objects
    machines: MachineManager
    networks: Networks
    resolve_template: Callable[[ResolveTemplateRequest], Awaitable[ResolveTemplateResponse]]
    folder: Path
    # By id in the build cache.
    publishing: Locks = field(default_factory=Locks)

    @property
    def scratch(self) -> Scratch:
        vmm = self.settings.vmm
        return Scratch(self.folder, vmm.template_disk_mib << 20, vmm.disk_reserve_mib << 20)

    async def resolve(self, host: str, *, for_proxy: bool = False) -> Sequence[str]:
        request = ResolveHostRequest(host=host, for_proxy=for_proxy)
        return (await self.networks.ResolveHost(request)).addresses
