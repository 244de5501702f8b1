"""WorkerService."""

from collections.abc import Mapping
from dataclasses import dataclass

from caisson_lib.base.tasks import Tasks
from caisson_lib.database import Database
from caisson_proto.api.v1 import worker_pb2 as pb
from caisson_scheduler.controllers.warm_pools import WarmPools
from caisson_scheduler.controllers.workers import WorkerRegistry
from caisson_scheduler.db import templates
from caisson_scheduler.model.pool_sizing import Pool, PoolKey, allocate, members
from caisson_scheduler.model.timestamps import timestamp
from caisson_scheduler.model.worker import Worker
from caisson_scheduler.placement.worker_cache import WorkerCache


@dataclass
class WorkerServicer:
    pools: WarmPools
    registry: WorkerRegistry
    database: Database
    worker_cache: WorkerCache
    tasks: Tasks

    async def ListWorkers(self, request: pb.ListWorkersRequest) -> pb.ListWorkersResponse:
        async with self.database.connection() as connection:
            known = await self.worker_cache.exact(connection)
            wanted = await self.pools.wanted(connection, known)
            shown = [self._shown(worker, wanted) for worker in known]
            pools = [pool for worker in shown for pool in worker.pools]
            names = await templates.names_by_key(connection, [pool.template for pool in pools])
        for pool in pools:
            pool.template = names.get(pool.template, pool.template)
        return pb.ListWorkersResponse(workers=shown)

    async def DrainWorker(self, request: pb.DrainWorkerRequest) -> pb.DrainWorkerResponse:
        worker = await self.registry.set_draining(request.id, "drain")
        return pb.DrainWorkerResponse(worker=self._shown(worker, {}))

    async def UndrainWorker(self, request: pb.UndrainWorkerRequest) -> pb.UndrainWorkerResponse:
        worker = await self.registry.set_draining(request.id, "")
        return pb.UndrainWorkerResponse(worker=self._shown(worker, {}))

    async def RemoveWorker(self, request: pb.RemoveWorkerRequest) -> pb.RemoveWorkerResponse:
        await self.tasks.finish(self.registry.remove(request.id, request.force))
        return pb.RemoveWorkerResponse()

    def _shown(self, worker: Worker, wanted: Mapping[PoolKey, Pool]) -> pb.Worker:
        report, allocated = worker.report, allocate(worker, wanted)
        return pb.Worker(
            id=worker.id,
            driver=report.driver,
            driver_reason=report.driver_reason,
            emulated=report.emulated,
            online=worker.online,
            capacity=report.capacity,
            used_memory_mib=worker.used_memory_mib,
            resident_memory_mib=report.memory.in_use_mib,
            memory_overcommit=worker.overcommit,
            sandboxes=worker.sandboxes,
            pools=[
                pb.Pool(
                    template=key.template,
                    shape=key.shape.to_proto(),
                    warm=sum(warm.ready for warm in members(worker, key)),
                    target=0 if worker.draining or worker.problem else target,
                )
                for key, target in allocated.items()
                if worker.has_prepared(*key)
            ],
            heartbeat_time=timestamp(worker.heartbeat_time),
            draining=bool(worker.draining),
            lost=worker.lost,
            used_cpus=worker.used_cpus,
            platform=report.platform,
            problem=worker.problem,
        )
