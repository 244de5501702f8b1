"""Calls to workers. A lost worker has no address, and is taken to have no VM."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING

import grpc

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.model.scopes import tenant_of
from caisson_lib.rpc.dial import is_connected, opened
from caisson_lib.rpc.worker_channels import WorkerChannels
from caisson_proto.api.v1.build_pb2 import BuildLogLine, Recipe
from caisson_proto.api.v1.sandbox_pb2 import Usage
from caisson_proto.vmm.v1 import machine_pb2 as pb
from caisson_proto.vmm.v1.builder_pb2 import RunBuildRequest
from caisson_proto.vmm.v1.builder_pb2_grpc import BuilderServiceStub
from caisson_proto.vmm.v1.machine_pb2_grpc import MachineServiceStub
from caisson_proto.vmm.v1.store_pb2_grpc import ObjectServiceStub
from caisson_scheduler.model.mounts import Mount
from caisson_scheduler.model.records import Sandbox, StoredEnv
from caisson_scheduler.model.shape import Shape
from caisson_scheduler.model.states import State, disks_gone

if TYPE_CHECKING:
    from caisson_proto.vmm.v1.builder_pb2_grpc import BuilderServiceAsyncStub
    from caisson_proto.vmm.v1.machine_pb2_grpc import MachineServiceAsyncStub
    from caisson_proto.vmm.v1.store_pb2_grpc import ObjectServiceAsyncStub

# Workers bound their waits for guests. Moving a large VM's state rightly takes many minutes.
_LONG = 3600.0
# Twice what a worker allows its VMM, as the memory must then be stored too.
_SECONDS_PER_MIB = 0.25


def _ref(sandbox: Sandbox) -> pb.MachineRef:
    return pb.MachineRef(sandbox_id=sandbox.id, epoch=sandbox.epoch)


def warm_ref(vm_id: str) -> pb.MachineRef:
    return pb.MachineRef(sandbox_id=vm_id, epoch=1)


class WorkerLostError(CaissonError):
    def __init__(self) -> None:
        super().__init__(Reason.NOT_RESIDENT, "The sandbox's worker is lost.")


class VmmClient:
    def __init__(
        self,
        channels: WorkerChannels,
        open_env: Callable[[str, StoredEnv], Awaitable[Mapping[str, str]]],
    ) -> None:
        self._channels = channels
        self._open_env = open_env

    async def _binding(self, sandbox: Sandbox) -> pb.Binding:
        env = await self._open_env(sandbox.scope, sandbox.env)
        return pb.Binding(env=env, grant=sandbox.grant, reserve_memory=sandbox.reserve_memory)

    def _channel(self, address: str) -> grpc.aio.Channel:
        if not address:
            raise WorkerLostError
        return self._channels.to(address)

    def _at(self, address: str) -> "MachineServiceAsyncStub":
        return MachineServiceStub(self._channel(address))

    def builder(self, address: str) -> "BuilderServiceAsyncStub":
        return BuilderServiceStub(self._channel(address))

    def objects(self, address: str) -> "ObjectServiceAsyncStub":
        return ObjectServiceStub(self._channel(address))

    async def connect(self, address: str) -> None:
        if not is_connected(self._channel(address)):
            await self.list_vms(address)

    async def build(
        self, sandbox: Sandbox, recipe: Recipe, object_id: str, template_id: str
    ) -> AsyncGenerator[Sequence[BuildLogLine], None]:
        request = RunBuildRequest(
            machine=_ref(sandbox),
            scope=sandbox.scope,
            recipe=recipe,
            object_id=object_id,
            template_id=template_id,
        )
        async with opened(self.builder(sandbox.address).RunBuild(request)) as responses:
            async for response in responses:
                yield response.lines

    async def prepare(
        self, address: str, template: str, shape: Shape, tenant: str
    ) -> AsyncGenerator[str, None]:
        request = pb.PrepareBaseRequest(template=template, shape=shape.to_proto(), tenant=tenant)
        async with opened(self._at(address).PrepareBase(request)) as responses:
            async for response in responses:
                yield response.progress

    async def prepare_quietly(self, address: str, template: str, shape: Shape, tenant: str) -> None:
        async with aclosing(self.prepare(address, template, shape, tenant)) as lines:
            async for _ in lines:
                pass

    async def start_warm(
        self, address: str, vm_id: str, template: str, shape: Shape, tenant: str
    ) -> None:
        request = pb.StartMachineRequest(
            machine=warm_ref(vm_id), template=template, shape=shape.to_proto(), tenant=tenant
        )
        await self._at(address).StartMachine(request, timeout=_LONG)

    async def start(
        self, sandbox: Sandbox, object_id: str, mounts: Sequence[Mount] = (), cold: bool = False
    ) -> None:
        """Starts from a stored object or, if none is named, from the sandbox's template."""
        request = pb.StartMachineRequest(
            machine=_ref(sandbox),
            template=sandbox.template,
            shape=sandbox.shape.to_proto(),
            cold=cold,
            tenant=tenant_of(sandbox.scope),
            binding=await self._binding(sandbox),
            volumes=[
                pb.AttachedVolume(path=m.path, read_only=m.read_only, revision_id=m.revision_id)
                for m in mounts
            ],
        )
        if object_id:
            request.snapshot_id = object_id
        await self._at(sandbox.address).StartMachine(request, timeout=_LONG)

    async def boot_own_disks(self, sandbox: Sandbox) -> None:
        request = pb.StartMachineRequest(
            machine=_ref(sandbox),
            own_disks=True,
            shape=sandbox.shape.to_proto(),
            binding=await self._binding(sandbox),
        )
        try:
            await self._at(sandbox.address).StartMachine(request, timeout=_LONG)
        except CaissonError as error:
            raise (disks_gone(sandbox.id) if error.reason == Reason.NOT_FOUND else error) from None

    async def bind(self, sandbox: Sandbox) -> None:
        request = pb.BindMachineRequest(machine=_ref(sandbox), binding=await self._binding(sandbox))
        await self._at(sandbox.address).BindMachine(request, timeout=_LONG)

    async def pause(self, sandbox: Sandbox, min_idle_seconds: int = 0) -> None:
        request = pb.PauseMachineRequest(machine=_ref(sandbox), min_idle_seconds=min_idle_seconds)
        await self._at(sandbox.address).PauseMachine(request, timeout=_LONG)

    async def unpause(self, sandbox: Sandbox) -> None:
        request = pb.UnpauseMachineRequest(machine=_ref(sandbox))
        await self._at(sandbox.address).UnpauseMachine(request, timeout=_LONG)

    async def grow_disk(self, sandbox: Sandbox, disk_mib: int) -> str:
        """Gives why the guest's file system has not grown with its drive, if it has not."""
        request = pb.GrowMachineDiskRequest(machine=_ref(sandbox), disk_mib=disk_mib)
        return (await self._at(sandbox.address).GrowMachineDisk(request, timeout=_LONG)).problem

    async def align(self, sandbox: Sandbox) -> None:
        await (self.pause(sandbox) if sandbox.state is State.PAUSED else self.unpause(sandbox))

    async def snapshot(
        self,
        sandbox: Sandbox,
        object_id: str,
        *,
        leave_paused: bool,
        revisions: Mapping[str, str] | None = None,
        min_idle_seconds: int = 0,
        disks_only: bool = False,
        preempted: bool = False,
    ) -> pb.SnapshotMachineResponse:
        request = pb.SnapshotMachineRequest(
            machine=_ref(sandbox),
            snapshot_id=object_id,
            leave_paused=leave_paused,
            volume_revisions=revisions,
            min_idle_seconds=min_idle_seconds,
            disks_only=disks_only,
            preempted=preempted,
            salvage=sandbox.state is State.LOST,
        )
        return await self._snapshot(sandbox, request)

    async def checkpoint(
        self, sandbox: Sandbox, object_id: str, only_if_changed: bool
    ) -> pb.SnapshotMachineResponse:
        request = pb.SnapshotMachineRequest(
            machine=_ref(sandbox), snapshot_id=object_id, only_if_changed=only_if_changed
        )
        return await self._snapshot(sandbox, request)

    async def _snapshot(
        self, sandbox: Sandbox, request: pb.SnapshotMachineRequest
    ) -> pb.SnapshotMachineResponse:
        timeout = _LONG + sandbox.shape.memory_mib * _SECONDS_PER_MIB
        return await self._at(sandbox.address).SnapshotMachine(request, timeout=timeout)

    async def save_volumes(
        self, sandbox: Sandbox, revisions: Mapping[str, str], leave_paused: bool
    ) -> bool:
        """Says whether the guest flushed them."""
        request = pb.SaveVolumesRequest(
            machine=_ref(sandbox), volume_revisions=revisions, leave_paused=leave_paused
        )
        return not (await self._at(sandbox.address).SaveVolumes(request, timeout=_LONG)).unflushed

    async def destroy(
        self, sandbox: Sandbox, revisions: Mapping[str, str] | None = None, preempted: bool = False
    ) -> pb.DestroyMachineResponse:
        if not sandbox.address:
            return pb.DestroyMachineResponse()
        request = pb.DestroyMachineRequest(
            machine=_ref(sandbox), volume_revisions=revisions, preempted=preempted
        )
        return await self._at(sandbox.address).DestroyMachine(request, timeout=_LONG)

    async def destroy_unowned(self, address: str, machine: pb.MachineRef) -> None:
        request = pb.DestroyMachineRequest(machine=machine)
        await self._at(address).DestroyMachine(request, timeout=_LONG)

    async def list_vms(self, address: str) -> pb.ListMachinesResponse:
        return await self._at(address).ListMachines(pb.ListMachinesRequest())

    async def status(self, sandbox: Sandbox) -> pb.MachineStatus | None:
        listed = (await self.list_vms(sandbox.address)).machines if sandbox.address else []
        return next((status for status in listed if status.machine == _ref(sandbox)), None)

    async def usage(self, sandbox: Sandbox) -> Sequence[Usage]:
        request = pb.ReadUsageRequest(machine=_ref(sandbox))
        return (await self._at(sandbox.address).ReadUsage(request)).samples

    async def format_volume(self, address: str, revision_id: str, size_mib: int) -> None:
        request = pb.FormatVolumeRequest(revision_id=revision_id, size_mib=size_mib)
        await self._at(address).FormatVolume(request, timeout=_LONG)

    async def delete_objects(self, address: str, ids: Sequence[str]) -> None:
        request = pb.DeleteObjectsRequest(object_ids=ids)
        await self._at(address).DeleteObjects(request, timeout=_LONG)

    async def fence(self, address: str, name: str, incarnation: int) -> None:
        await self._at(address).FenceWorker(
            pb.FenceWorkerRequest(name=name, incarnation=incarnation)
        )
