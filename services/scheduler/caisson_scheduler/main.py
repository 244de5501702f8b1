"""Puts the scheduler together."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from caisson_lib.base.tasks import Tasks
from caisson_lib.database import database_url, open_database
from caisson_lib.observability.metrics import reporting
from caisson_lib.rpc.serve import service_of
from caisson_lib.rpc.transport import Transport
from caisson_lib.rpc.worker_channels import WorkerChannels
from caisson_lib.settings import Settings
from caisson_proto.api.v1 import (
    build_pb2,
    quota_pb2,
    recording_pb2,
    sandbox_pb2,
    snapshot_pb2,
    store_pb2,
    template_pb2,
    tenant_pb2,
    volume_pb2,
    worker_pb2,
)
from caisson_proto.scheduler.v1 import claim_pb2, fleet_pb2
from caisson_scheduler.clients.vault import VaultClient
from caisson_scheduler.clients.vmm import VmmClient
from caisson_scheduler.controllers.builds import BuildController
from caisson_scheduler.controllers.checkpoints import CheckpointController
from caisson_scheduler.controllers.erasure import Eraser
from caisson_scheduler.controllers.gc import GarbageCollector, prune
from caisson_scheduler.controllers.metrics import OperationAges, read_gauges
from caisson_scheduler.controllers.plain_records import encrypt_plain_records
from caisson_scheduler.controllers.reconciler import Reconciler
from caisson_scheduler.controllers.shutdown import reopen
from caisson_scheduler.controllers.store import StoreController
from caisson_scheduler.controllers.stored_bytes import StoredBytes
from caisson_scheduler.controllers.timers import TimerController
from caisson_scheduler.controllers.warm_pools import WarmPools
from caisson_scheduler.controllers.workers import WorkerRegistry
from caisson_scheduler.db import MIGRATIONS, SCHEMA, waiters
from caisson_scheduler.db.replicas import open_session
from caisson_scheduler.db.wakes import retime_preempted
from caisson_scheduler.engine.lifecycle import Lifecycle
from caisson_scheduler.engine.runner import OperationRunner
from caisson_scheduler.keys.issuer import KeyIssuer
from caisson_scheduler.keys.record_cipher import RecordCipher
from caisson_scheduler.keys.tenant_keys import TenantKeys
from caisson_scheduler.operations.catalog import Catalog
from caisson_scheduler.operations.create import Creator
from caisson_scheduler.operations.verbs import VERBS
from caisson_scheduler.operations.volumes import Volumes
from caisson_scheduler.placement.pool_demand import PoolDemand
from caisson_scheduler.placement.queue import Queue
from caisson_scheduler.placement.worker_cache import WorkerCache
from caisson_scheduler.rpc.builds import BuildServicer
from caisson_scheduler.rpc.fleet import FleetServicer
from caisson_scheduler.rpc.quotas import QuotaServicer
from caisson_scheduler.rpc.recordings import ClaimServicer, RecordingServicer
from caisson_scheduler.rpc.sandboxes import SandboxServicer
from caisson_scheduler.rpc.snapshots import SnapshotServicer
from caisson_scheduler.rpc.store import StoreServicer
from caisson_scheduler.rpc.templates import TemplateServicer
from caisson_scheduler.rpc.tenants import TenantServicer
from caisson_scheduler.rpc.volumes import VolumeServicer
from caisson_scheduler.rpc.workers import WorkerServicer

_PRUNE_SECONDS = 600
_KEYS_SECONDS = 10


@asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[OperationRunner]:
    url, transport = database_url(settings, "scheduler"), Transport(settings, "scheduler")
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        database = await enter(open_database(url, SCHEMA, MIGRATIONS))
        session = await enter(open_session(database))
        vault = VaultClient(await enter(transport.dial("vault")))
        keys = TenantKeys(database, vault)
        cipher = RecordCipher(keys)
        vmm = VmmClient(await enter(WorkerChannels(transport)), cipher.open_env)
        tasks, cache, demand = await enter(Tasks()), WorkerCache(), PoolDemand()
        own, clustered, me = settings.scheduler, settings.cluster.enabled, session.replica_id

        queue = Queue(own, database, me)
        issuer = KeyIssuer(database, keys)
        runner = OperationRunner(VERBS, own, database, session, vmm, vault, cache, tasks)
        lifecycle = Lifecycle(runner, own, database, cache, tasks, queue)
        catalog = Catalog(own, database, vmm, cache)
        creator = Creator(
            runner, catalog, cipher, demand, own, database, vmm, cache, tasks, me, clustered, queue
        )
        volumes = Volumes(runner, lifecycle, own, database, vmm, cache, tasks, me)
        pools = WarmPools(runner, demand, own, database, vmm, cache, tasks, me, clustered)
        reconciler = Reconciler(runner, lifecycle, own, database, vmm, cache, tasks, me, clustered)
        registry = WorkerRegistry(own, settings.cluster, database, vmm, vault, cache)
        timers = TimerController(lifecycle, own, database, tasks, me)
        builds = BuildController(catalog, creator, lifecycle, cipher, own, database, vmm, tasks, me)
        eraser = Eraser(lifecycle, keys, database, vault, tasks, me)
        await database.query(retime_preempted)
        await reopen(database, clustered)
        session.listen(waiters.CHANNEL, queue.notify)
        await queue.advance()
        stack.enter_context(reporting(partial(read_gauges, database, OperationAges())))

        pause = own.reconcile_seconds
        tasks.every(pause, reconciler.reconcile)
        tasks.every(pause, timers.find_replicas)
        tasks.every(0, timers.expire)
        tasks.every(pause, CheckpointController(own, database, vmm, cache, tasks, me).start_due)
        tasks.every(pause, GarbageCollector(database, vmm, cache, tasks, clustered).collect)
        tasks.every(_PRUNE_SECONDS, partial(prune, database, own))
        tasks.every(0, pools.reconcile)
        tasks.every(pause, builds.fail_orphaned)
        tasks.every(pause, eraser.finish_interrupted)
        tasks.every(_KEYS_SECONDS, keys.forget_erased)
        tasks.every(_KEYS_SECONDS, partial(encrypt_plain_records, database, cipher))
        if clustered:
            tasks.every(pause, registry.expire_workers)
            tasks.every(_PRUNE_SECONDS, registry.prune_lost)

        servicers = {
            build_pb2: BuildServicer(builds, catalog, cipher, own, database, vmm, tasks),
            quota_pb2: QuotaServicer(database, vault, StoredBytes(database, vmm, cache)),
            recording_pb2: RecordingServicer(database),
            claim_pb2: ClaimServicer(database),
            sandbox_pb2: SandboxServicer(runner, creator, lifecycle, database, session, vmm),
            snapshot_pb2: SnapshotServicer(database, lifecycle),
            store_pb2: StoreServicer(StoreController(database, vmm, cache)),
            volume_pb2: VolumeServicer(database, volumes),
            template_pb2: TemplateServicer(catalog, database),
            tenant_pb2: TenantServicer(keys, eraser),
            worker_pb2: WorkerServicer(pools, registry, database, cache, tasks),
            fleet_pb2: FleetServicer(
                runner, lifecycle, reconciler, registry, catalog, issuer, own, database, tasks
            ),
        }
        await enter(transport.serve({service_of(file): one for file, one in servicers.items()}))
        await enter(queue.running())
        yield runner
