"""WorkerService."""

from caisson_proto.api.v1 import worker_pb2 as pb
from caisson_scheduler.backends import Backends
from caisson_scheduler.placement import Worker
from caisson_scheduler.pool_plan import PoolKey, members
from caisson_scheduler.pools import Pools
from caisson_scheduler.records import timestamp
from caisson_scheduler.store import workers


class WorkerServicer:
    def __init__(self, backends: Backends, pools: Pools) -> None:
        self._backends = backends
        self._pools = pools

    async def ListWorkers(self, request: pb.ListWorkersRequest) -> pb.ListWorkersResponse:
        async with self._backends.database.connection() as connection:
            known = await workers.load(connection)
            wanted = await self._pools.wanted(connection)
        return pb.ListWorkersResponse(workers=[self._shown(worker, wanted) for worker in known])

    def _shown(self, worker: Worker, wanted: list[PoolKey]) -> pb.Worker:
        report = worker.report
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
                    shape=key.size.to_proto(),
                    warm=sum(warm.ready for warm in members(worker, key)),
                    target=self._backends.settings.pool_size,
                )
                for key in wanted
                if worker.has_prepared(*key)
            ],
            heartbeat_time=timestamp(worker.heartbeat_time),
        )
