"""Puts the scheduler together."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from google.protobuf.descriptor import FileDescriptor, ServiceDescriptor

from caisson_lib.base.tasks import Tasks
from caisson_lib.database import database_url, open_database
from caisson_lib.observability.metrics import reporting
from caisson_lib.rpc.transport import Transport
from caisson_lib.rpc.worker_channels import WorkerChannels
from caisson_lib.settings import Settings
from caisson_proto.api.v1 import (
    build_pb2,
    quota_pb2,
    sandbox_pb2,
    snapshot_pb2,
    template_pb2,
    volume_pb2,
    worker_pb2,
)
from caisson_proto.scheduler.v1 import fleet_pb2
from caisson_scheduler.clients.vault import VaultClient
from caisson_scheduler.clients.vmm import VmmClient
from caisson_scheduler.controllers import gc
from caisson_scheduler.controllers.builds import BuildController
from caisson_scheduler.controllers.metrics import OperationAges, read_gauges
from caisson_scheduler.controllers.reconciler import Reconciler
from caisson_scheduler.controllers.shutdown import reopen
from caisson_scheduler.controllers.timers import TimerController
from caisson_scheduler.controllers.warm_pools import WarmPools
from caisson_scheduler.controllers.workers import WorkerRegistry
from caisson_scheduler.db import MIGRATIONS, SCHEMA
from caisson_scheduler.db.replicas import open_session
from caisson_scheduler.engine.backends import Backends
from caisson_scheduler.engine.lifecycle import Lifecycle
from caisson_scheduler.engine.runner import OperationRunner
from caisson_scheduler.operations.create import Creator
from caisson_scheduler.operations.verbs import VERBS
from caisson_scheduler.operations.volumes import Volumes
from caisson_scheduler.placement.pool_demand import PoolDemand
from caisson_scheduler.rpc.builds import BuildServicer
from caisson_scheduler.rpc.fleet import FleetServicer
from caisson_scheduler.rpc.quotas import QuotaServicer
from caisson_scheduler.rpc.sandboxes import SandboxServicer
from caisson_scheduler.rpc.snapshots import SnapshotServicer
from caisson_scheduler.rpc.templates import TemplateServicer
from caisson_scheduler.rpc.volumes import VolumeServicer
from caisson_scheduler.rpc.workers import WorkerServicer

_PRUNE_SECONDS = 600


def _service(file: FileDescriptor) -> ServiceDescriptor:
    (service,) = file.services_by_name.values()
    return service


@asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[Backends]:
    url, transport = database_url(settings), Transport(settings, "scheduler")
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        database = await enter(open_database(url, SCHEMA, MIGRATIONS))
        backends = Backends(
            settings=settings.scheduler,
            database=database,
            session=await enter(open_session(database)),
            vmm=VmmClient(await enter(WorkerChannels(transport))),
            vault=VaultClient(await enter(transport.dial("vault"))),
            tasks=await enter(Tasks()),
            cluster=settings.cluster,
        )
        runner = OperationRunner(backends, VERBS)
        lifecycle = Lifecycle(backends, runner)
        demand = PoolDemand()
        pools = WarmPools(backends, runner, demand)
        reconciler = Reconciler(backends, runner, lifecycle)
        registry = WorkerRegistry(backends)
        await reopen(database, settings.cluster.enabled)
        stack.enter_context(reporting(partial(read_gauges, database, OperationAges())))

        pause = settings.scheduler.reconcile_seconds
        backends.tasks.every(pause, reconciler.reconcile)
        timers = TimerController(backends, lifecycle)
        backends.tasks.every(pause, timers.find_replicas)
        backends.tasks.every(0, timers.expire)
        backends.tasks.every(pause, partial(gc.collect, backends))
        backends.tasks.every(_PRUNE_SECONDS, partial(gc.prune, backends))
        backends.tasks.every(0, pools.reconcile)
        if settings.cluster.enabled:
            backends.tasks.every(pause, registry.expire_workers)
            backends.tasks.every(_PRUNE_SECONDS, registry.prune_lost)

        creator = Creator(backends, runner, demand)
        builds = BuildController(backends, creator, lifecycle)
        backends.tasks.every(pause, builds.fail_orphaned)
        servicers = {
            build_pb2.DESCRIPTOR: BuildServicer(backends, builds),
            quota_pb2.DESCRIPTOR: QuotaServicer(database, backends.vault),
            sandbox_pb2.DESCRIPTOR: SandboxServicer(backends, runner, creator, lifecycle),
            snapshot_pb2.DESCRIPTOR: SnapshotServicer(database, lifecycle),
            volume_pb2.DESCRIPTOR: VolumeServicer(database, Volumes(backends, runner, lifecycle)),
            template_pb2.DESCRIPTOR: TemplateServicer(backends),
            worker_pb2.DESCRIPTOR: WorkerServicer(backends, pools, registry),
            fleet_pb2.DESCRIPTOR: FleetServicer(backends, runner, lifecycle, reconciler, registry),
        }
        await enter(transport.serve({_service(file): one for file, one in servicers.items()}))
        yield backends
