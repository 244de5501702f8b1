"""MachineService. A change that has begun is carried through, even if its caller goes away."""

import asyncio
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.failpoints import failpoint
from caisson_lib.base.tasks import Tasks
from caisson_lib.model.preemption import preempted_during_call
from caisson_proto.vmm.v1 import machine_pb2 as pb
from caisson_vmm.machines import disk_growth
from caisson_vmm.machines.manager import MachineManager
from caisson_vmm.model.errors import CorruptError, storage_errors
from caisson_vmm.snapshots.bases import Bases
from caisson_vmm.snapshots.save import SnapshotWriter
from caisson_vmm.snapshots.start import Starter
from caisson_vmm.store.buckets.base import Bucket
from caisson_vmm.store.gc.loop import GcLoop
from caisson_vmm.worker.health import Health
from caisson_vmm.worker.lease import fence_key
from caisson_vmm.worker.memory_pressure import MemoryGuard


@dataclass
class MachineServicer:
    machines: MachineManager
    bases: Bases
    starter: Starter
    snapshots: SnapshotWriter
    gc: GcLoop
    fences: Bucket
    health: Health
    memory: MemoryGuard
    tasks: Tasks

    async def PrepareBase(
        self, request: pb.PrepareBaseRequest
    ) -> AsyncIterator[pb.PrepareBaseResponse]:
        with self._starting():
            async for line in self.bases.prepare(request.template, request.shape, request.tenant):
                yield pb.PrepareBaseResponse(progress=line)

    async def StartMachine(self, request: pb.StartMachineRequest) -> pb.StartMachineResponse:
        with self._starting(), storage_errors(f"start sandbox {request.machine.sandbox_id}"):
            await self.tasks.finish(self.starter.start(request))
        self.health.forget_failures()
        return pb.StartMachineResponse()

    async def BindMachine(self, request: pb.BindMachineRequest) -> pb.BindMachineResponse:
        with storage_errors(f"update sandbox {request.machine.sandbox_id}"):
            async with self.machines.locked(request.machine) as machine:
                await self.machines.bind(machine, request.binding)
        return pb.BindMachineResponse()

    async def PauseMachine(self, request: pb.PauseMachineRequest) -> pb.PauseMachineResponse:
        async def pause() -> None:
            async with self.machines.locked(request.machine) as machine:
                machine.require_idle(request.min_idle_seconds)
                await machine.control.pause()
                await failpoint("vmm.pause.done")

        with storage_errors(f"pause sandbox {request.machine.sandbox_id}"):
            await self.tasks.finish(pause())
        return pb.PauseMachineResponse()

    async def UnpauseMachine(self, request: pb.UnpauseMachineRequest) -> pb.UnpauseMachineResponse:
        async def unpause() -> None:
            async with self.machines.locked(request.machine) as machine:
                await machine.control.unpause()
                await failpoint("vmm.unpause.done")

        await self.tasks.finish(unpause())
        return pb.UnpauseMachineResponse()

    async def GrowMachineDisk(
        self, request: pb.GrowMachineDiskRequest
    ) -> pb.GrowMachineDiskResponse:
        async def grow() -> str:
            async with self.machines.locked(request.machine) as machine:
                return await disk_growth.grow(machine, request.disk_mib)

        with storage_errors(f"resize sandbox {request.machine.sandbox_id}"):
            return pb.GrowMachineDiskResponse(problem=await self.tasks.finish(grow()))

    async def SnapshotMachine(
        self, request: pb.SnapshotMachineRequest
    ) -> pb.SnapshotMachineResponse:
        async def snapshot() -> pb.SnapshotMachineResponse:
            async with (
                self.machines.locked(request.machine, even_lost=True) as machine,
                self.memory.saving(),
            ):
                try:
                    return await self.snapshots.take(machine, request)
                except Exception:
                    self.gc.request()
                    raise

        with storage_errors(f"save sandbox {request.machine.sandbox_id}"):
            return await self.tasks.finish(snapshot())

    async def SaveVolumes(self, request: pb.SaveVolumesRequest) -> pb.SaveVolumesResponse:
        async def save() -> bool:
            async with (
                self.machines.locked(request.machine, even_lost=True) as machine,
                self.memory.saving(),
            ):
                revisions = request.volume_revisions
                return await self.snapshots.save_volumes(machine, revisions, request.leave_paused)

        with storage_errors(f"save the volumes of sandbox {request.machine.sandbox_id}"):
            return pb.SaveVolumesResponse(unflushed=not await self.tasks.finish(save()))

    async def DestroyMachine(self, request: pb.DestroyMachineRequest) -> pb.DestroyMachineResponse:
        response = pb.DestroyMachineResponse()
        revisions = request.volume_revisions

        async def destroy() -> None:
            # Whoever has its lock may be waiting with it, and its volumes are better had unflushed.
            doomed = self.machines.current(request.machine)
            wait = doomed.process.store_wait() if doomed else None
            if doomed and wait and (not revisions or isinstance(wait.failure, CorruptError)):
                doomed.process.kill("it was deleted while it waited for the store")
                await doomed.jail.ended.wait()
            async with self.machines.lock(request.machine.sandbox_id):
                if not (machine := self.machines.current(request.machine)):
                    response.volumes_stored = await self._stored_earlier(revisions.values())
                    return
                why = None
                if revisions:
                    async with self.memory.saving():
                        flushed = await self.snapshots.save_volumes(machine, revisions)
                    response.unflushed = not flushed
                    await failpoint("vmm.destroy.saved")
                elif request.preempted:
                    why = CaissonError(Reason.UNAVAILABLE, preempted_during_call(machine.id))
                elif machine.control.paused:
                    stopped = f"Sandbox {machine.id} was suspended or deleted during the call."
                    why = CaissonError(Reason.UNAVAILABLE, stopped)
                await self.machines.destroy(machine, why)
                response.volumes_stored = True

        with storage_errors(f"save the volumes of sandbox {request.machine.sandbox_id}"):
            await self.tasks.finish(destroy())
        return response

    async def ListMachines(self, request: pb.ListMachinesRequest) -> pb.ListMachinesResponse:
        statuses = await self.machines.statuses()
        shortfall = self.memory.pressure().shortfall
        return pb.ListMachinesResponse(machines=statuses, memory_shortfall_mib=shortfall)

    async def ReadUsage(self, request: pb.ReadUsageRequest) -> pb.ReadUsageResponse:
        machine = self.machines.current(request.machine)
        if machine and machine.monitor.usage.is_due and machine.monitor.ping_is_due(at_once=True):
            await self.tasks.finish(machine.monitor.ping())
        return pb.ReadUsageResponse(samples=machine.monitor.usage.samples() if machine else [])

    async def FormatVolume(self, request: pb.FormatVolumeRequest) -> pb.FormatVolumeResponse:
        with storage_errors("make the volume"):
            work = self.snapshots.format_volume(request.revision_id, request.size_mib)
            await self.tasks.finish(work)
        return pb.FormatVolumeResponse()

    async def DeleteObjects(self, request: pb.DeleteObjectsRequest) -> pb.DeleteObjectsResponse:
        await self.snapshots.delete(request.object_ids)
        self.gc.request()
        return pb.DeleteObjectsResponse()

    async def FenceWorker(self, request: pb.FenceWorkerRequest) -> pb.FenceWorkerResponse:
        await asyncio.to_thread(self.fences.put, fence_key(request.name, request.incarnation), b"")
        return pb.FenceWorkerResponse()

    @contextmanager
    def _starting(self) -> Iterator[None]:
        """An outage of netgw is a refusal: the scheduler may try another worker."""
        try:
            with self.health.counting():
                yield
        except CaissonError as error:
            if error.reason in (Reason.UNAVAILABLE, Reason.DEADLINE_EXCEEDED):
                raise CaissonError(Reason.NOT_RESIDENT, error.message) from None
            raise

    async def _stored_earlier(self, revision_ids: Collection[str]) -> bool:
        try:
            return not revision_ids or await self.snapshots.are_stored(revision_ids)
        except CaissonError as error:
            # Not a refusal: the scheduler would give up the revisions of a VM that is gone.
            raise CaissonError(Reason.UNAVAILABLE, error.message) from None
