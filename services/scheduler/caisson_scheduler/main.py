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
from caisson_scheduler.clients.vault import Grants
from caisson_scheduler.clients.vmm import Machines
from caisson_scheduler.controllers import gc
from caisson_scheduler.controllers.builds import Runner
from caisson_scheduler.controllers.metrics import Ages, take_census
from caisson_scheduler.controllers.reconciler import Reconciler
from caisson_scheduler.controllers.shutdown import reopen
from caisson_scheduler.controllers.timers import TimerJobs
from caisson_scheduler.controllers.warm_pools import Pools
from caisson_scheduler.controllers.workers import Roster
from caisson_scheduler.db import MIGRATIONS, SCHEMA
from caisson_scheduler.db.session import present
from caisson_scheduler.operations.begin import Transitions
from caisson_scheduler.operations.creation import Creation
from caisson_scheduler.operations.deps import Backends
from caisson_scheduler.operations.runner import Operations
from caisson_scheduler.operations.volumes import Volumes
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
            presence=await enter(present(database)),
            machines=Machines(await enter(WorkerChannels(transport))),
            grants=Grants(await enter(transport.dial("vault"))),
            tasks=await enter(Tasks()),
            cluster=settings.cluster,
        )
        operations = Operations(backends)
        moves = Transitions(backends, operations)
        pools = Pools(backends, operations)
        reconciler = Reconciler(backends, operations, moves)
        roster = Roster(backends)
        await reopen(backends)
        stack.enter_context(reporting(partial(take_census, backends.database, Ages())))

        pause = settings.scheduler.reconcile_seconds
        backends.tasks.every(pause, reconciler.round)
        timers = TimerJobs(backends, moves)
        backends.tasks.every(pause, timers.find_replicas)
        backends.tasks.every(0, timers.expire)
        backends.tasks.every(pause, partial(gc.collect, backends))
        backends.tasks.every(_PRUNE_SECONDS, partial(gc.prune, backends))
        backends.tasks.every(0, pools.tend)
        if settings.cluster.enabled:
            backends.tasks.every(pause, roster.give_up_silent)
            backends.tasks.every(_PRUNE_SECONDS, roster.forget_departed)

        creation = Creation(backends, operations, pools)
        runner = Runner(backends, creation, moves)
        backends.tasks.every(pause, runner.tidy)
        servicers = {
            build_pb2.DESCRIPTOR: BuildServicer(backends, runner),
            quota_pb2.DESCRIPTOR: QuotaServicer(backends),
            sandbox_pb2.DESCRIPTOR: SandboxServicer(backends, operations, creation, moves),
            snapshot_pb2.DESCRIPTOR: SnapshotServicer(backends, moves),
            volume_pb2.DESCRIPTOR: VolumeServicer(backends, Volumes(backends, operations, moves)),
            template_pb2.DESCRIPTOR: TemplateServicer(backends),
            worker_pb2.DESCRIPTOR: WorkerServicer(backends, pools, roster),
            fleet_pb2.DESCRIPTOR: FleetServicer(backends, operations, moves, reconciler, roster),
        }
        await enter(transport.serve({_service(file): one for file, one in servicers.items()}))
        yield backends
