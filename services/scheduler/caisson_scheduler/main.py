"""Puts the scheduler together."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from google.protobuf.descriptor import FileDescriptor, ServiceDescriptor

from caisson_lib.cluster.member import Member
from caisson_lib.cluster.worker_channels import WorkerChannels
from caisson_lib.database import database_url, open_database
from caisson_lib.metrics import reporting
from caisson_lib.settings import Settings
from caisson_lib.tasks import Tasks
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
from caisson_scheduler import garbage
from caisson_scheduler.backends import Backends
from caisson_scheduler.builds.runner import Runner
from caisson_scheduler.census import Ages, take_census
from caisson_scheduler.creation import Creation
from caisson_scheduler.grants import Grants
from caisson_scheduler.machines import Machines
from caisson_scheduler.operations import Operations
from caisson_scheduler.pools import Pools
from caisson_scheduler.presence import present
from caisson_scheduler.quiesce import reopen
from caisson_scheduler.reconciler import Reconciler
from caisson_scheduler.roster import Roster
from caisson_scheduler.servicers.builds import BuildServicer
from caisson_scheduler.servicers.fleet import FleetServicer
from caisson_scheduler.servicers.quotas import QuotaServicer
from caisson_scheduler.servicers.sandboxes import SandboxServicer
from caisson_scheduler.servicers.snapshots import SnapshotServicer
from caisson_scheduler.servicers.templates import TemplateServicer
from caisson_scheduler.servicers.volumes import VolumeServicer
from caisson_scheduler.servicers.workers import WorkerServicer
from caisson_scheduler.store import MIGRATIONS, SCHEMA
from caisson_scheduler.timer_jobs import TimerJobs
from caisson_scheduler.transitions import Transitions
from caisson_scheduler.volumes import Volumes

_PRUNE_SECONDS = 600


def _service(file: FileDescriptor) -> ServiceDescriptor:
    (service,) = file.services_by_name.values()
    return service


@asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[Backends]:
    url, member = database_url(settings), Member(settings, "scheduler")
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        database = await enter(open_database(url, SCHEMA, MIGRATIONS))
        backends = Backends(
            settings=settings.scheduler,
            database=database,
            presence=await enter(present(database)),
            machines=Machines(await enter(WorkerChannels(member))),
            grants=Grants(await enter(member.dial("vault"))),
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
        backends.tasks.every(pause, partial(garbage.collect, backends))
        backends.tasks.every(_PRUNE_SECONDS, partial(garbage.prune, backends))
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
        await enter(member.serve({_service(file): one for file, one in servicers.items()}))
        yield backends
