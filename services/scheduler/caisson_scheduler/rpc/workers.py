"""WorkerService."""

from collections.abc import Mapping

from caisson_proto.api.v1 import worker_pb2 as pb
from caisson_scheduler.controllers.warm_pools import WarmPools
from caisson_scheduler.controllers.workers import WorkerRegistry
from caisson_scheduler.db import templates
from caisson_scheduler.engine.backends import Backends
from caisson_scheduler.model.placement import Worker
from caisson_scheduler.model.pool_sizing import Pool, PoolKey, allocate, members
from caisson_scheduler.model.timestamps import timestamp


class WorkerServicer:
    def __init__(self, backends: Backends, pools: WarmPools, registry: WorkerRegistry) -> None:
        self._backends = backends
        self._pools = pools
        self._registry = registry

    async def ListWorkers(self, request: pb.ListWorkersRequest) -> pb.ListWorkersResponse:
        async with self._backends.database.connection() as connection:
            known = await self._backends.worker_cache.exact(connection)
            wanted = await self._pools.wanted(connection, known)
            shown = [self._shown(worker, wanted) for worker in known]
            pools = [pool for worker in shown for pool in worker.pools]
            names = await templates.names_by_key(connection, [pool.template for pool in pools])
        for pool in pools:
            pool.template = names.get(pool.template, pool.template)
        return pb.ListWorkersResponse(workers=shown)

    async def DrainWorker(self, request: pb.DrainWorkerRequest) -> pb.DrainWorkerResponse:
        worker = await self._registry.set_draining(request.id, "drain")
        return pb.DrainWorkerResponse(worker=self._shown(worker, {}))

    async def UndrainWorker(self, request: pb.UndrainWorkerRequest) -> pb.UndrainWorkerResponse:
        worker = await self._registry.set_draining(request.id, "")
        return pb.UndrainWorkerResponse(worker=self._shown(worker, {}))

    async def RemoveWorker(self, request: pb.RemoveWorkerRequest) -> pb.RemoveWorkerResponse:
        await self._backends.tasks.finish(self._registry.remove(request.id, request.force))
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
