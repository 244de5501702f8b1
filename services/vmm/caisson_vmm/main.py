"""Puts the vmm together."""

import asyncio
import logging
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from caisson_lib.base.tasks import Tasks
from caisson_lib.observability.metrics import reporting
from caisson_lib.rpc.dial import dial
from caisson_lib.rpc.serve import service_of
from caisson_lib.rpc.transport import Transport
from caisson_lib.settings import Settings, SettingsError
from caisson_proto.api.v1 import code_pb2, file_pb2, process_pb2, tunnel_pb2
from caisson_proto.netgw.v1.network_pb2_grpc import NetworkServiceStub
from caisson_proto.scheduler.v1.claim_pb2_grpc import ClaimServiceStub
from caisson_proto.scheduler.v1.fleet_pb2_grpc import FleetServiceStub
from caisson_proto.vmm.v1 import builder_pb2, machine_pb2, response_pb2, store_pb2
from caisson_vmm.builds.deps import BuildDeps
from caisson_vmm.drivers.base import Driver
from caisson_vmm.drivers.detect import choose_driver
from caisson_vmm.drivers.firecracker.driver import Firecracker
from caisson_vmm.drivers.qemu import Qemu
from caisson_vmm.host.layout import emptied, unpacked_folder
from caisson_vmm.images import Images
from caisson_vmm.images.downloads import Downloads
from caisson_vmm.machines.boot_source import BootSource
from caisson_vmm.machines.control import STARTING
from caisson_vmm.machines.manager import MachineManager
from caisson_vmm.rpc.builds import BuilderServicer
from caisson_vmm.rpc.guest_proxy import GuestProxy
from caisson_vmm.rpc.machines import MachineServicer
from caisson_vmm.rpc.objects import ObjectServicer
from caisson_vmm.rpc.responses import ResponseServicer
from caisson_vmm.serving.open import open_serving
from caisson_vmm.snapshots.bases import Bases
from caisson_vmm.snapshots.cache import SnapshotCache
from caisson_vmm.snapshots.save import SnapshotWriter
from caisson_vmm.snapshots.start import Starter
from caisson_vmm.store.gc.loop import GcLoop
from caisson_vmm.store.open import open_bucket, open_objects
from caisson_vmm.worker.disk_pressure import WATCH_SECONDS, DiskGuard
from caisson_vmm.worker.health import Health, end_test_vm, start_test_vm
from caisson_vmm.worker.heartbeat import HeartbeatSender
from caisson_vmm.worker.join import Enrolment, check_can_join
from caisson_vmm.worker.keys import WorkerKeys
from caisson_vmm.worker.lease import WorkerLease
from caisson_vmm.worker.memory_pressure import MemoryGuard
from caisson_vmm.worker.metrics import collect_metrics
from caisson_vmm.worker.pit_threads import PitThreads
from caisson_vmm.worker.responses import Responses

log = logging.getLogger(__name__)

# Enough that long snapshots never leave a create waiting for a thread.
_THREADS = 128
_FENCE_SECONDS = 3


@asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[None]:
    try:
        choice = choose_driver(settings.vmm)
        fences = open_bucket(settings, _FENCE_SECONDS)
    except SettingsError as error:
        raise SystemExit(str(error)) from None
    log.info("driver chosen", extra=vars(choice))
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    home, transport = settings.home, Transport(settings, "vmm")
    clustered, enrolment = settings.cluster.enabled, Enrolment(settings)
    if clustered:
        check_can_join(settings, choice.emulated)
        await enrolment.begin()
    images = Images(settings.image_cache, settings.vmm, Downloads.of(settings.netgw))
    driver: Driver
    aslr = settings.vmm.aslr_in_emulation
    driver = Firecracker(images) if choice.driver == "firecracker" else Qemu(choice.emulated, aslr)
    scratch = emptied(unpacked_folder(home))

    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        networks = NetworkServiceStub(await enter(dial(home.socket("netgw"), "netgw")))
        scheduler = await enter(transport.dial("scheduler"))
        fleet, claims = FleetServiceStub(scheduler), ClaimServiceStub(scheduler)
        keys = WorkerKeys(fleet, settings)
        objects = open_objects(settings, keys)

        def image_holders() -> list[BootSource]:
            started = (m for m in machines if m.state != STARTING)
            return [*bases, *(BootSource(m.folder, m.record.spec) for m in started)]

        def images_in_use() -> set[str]:
            return {i for holder in image_holders() for i in holder.spec.images.values()}

        gc = GcLoop(objects, images_in_use)
        serving = await enter(open_serving(settings, objects, gc.request))
        files, tasks = serving.files, Tasks()
        machines: MachineManager = MachineManager(settings, driver, networks, tasks, serving)
        stack.callback(machines.release)
        snapshot_cache = SnapshotCache(scratch, objects, serving, tasks, image_holders)
        stack.push_async_callback(snapshot_cache.drop_unused)
        await enter(tasks)
        bases: Bases = Bases(settings, images, driver, machines, networks, tasks, objects, files)
        await machines.adopt()
        bases.load()
        memory = MemoryGuard(machines, tasks, settings.vmm, driver.overhead_mib)
        stack.enter_context(reporting(partial(collect_metrics, settings, choice, machines, memory)))

        async def collect_garbage() -> None:
            # First, since pins expire while a worker is off.
            await files.pins.renew()
            await gc.step()

        starter = Starter(driver, machines, bases, snapshot_cache, files, objects.keep_free)
        test_vm = partial(start_test_vm, settings, bases, starter, machines)
        health = Health(settings, networks, test_vm)
        snapshots = SnapshotWriter(objects, files.pins, scratch)
        servicer = MachineServicer(
            machines, bases, starter, snapshots, gc, fences, health, memory, tasks
        )
        resolve = fleet.ResolveTemplate
        deps = BuildDeps(settings, images, objects, machines, networks, resolve, scratch)
        builder = BuilderServicer(deps, gc)
        responses = Responses(objects, claims, settings.worker_id, scratch, tasks, gc.request)
        proxied = map(service_of, (process_pb2, file_pb2, tunnel_pb2, code_pb2))
        servicers = {
            service_of(machine_pb2): servicer,
            service_of(builder_pb2): builder,
            service_of(store_pb2): ObjectServicer(objects, gc),
            service_of(response_pb2): ResponseServicer(responses),
            **{service: GuestProxy(service, machines, clustered) for service in proxied},
        }
        lease = WorkerLease(settings, machines, fences) if clustered else None
        cached = objects.cache.complete_objects
        heartbeats = HeartbeatSender(
            fleet, settings, choice, driver, bases, health, memory, cached, lease
        )
        if lease:
            tasks.every(0.25, lease.enforce)
            tasks.every(1, lease.check_fence)
            tasks.every(2, enrolment.renew_if_due)
            tasks.every(10, partial(health.check_vmm, heartbeats.learn_platform))
        guard = DiskGuard(machines, tasks, scratch, settings.vmm)
        stack.callback(guard.close)
        await enter(transport.serve(servicers))
        tasks.spawn(end_test_vm(machines))
        tasks.every(1, health.check_disk)
        tasks.every(1, health.check_netgw)
        tasks.every(1, health.check_starts)
        tasks.every(0, heartbeats.beat)
        tasks.every(1, machines.check_guests)
        tasks.every(WATCH_SECONDS, guard.watch)
        tasks.every(0.5, guard.step)
        tasks.every(0, memory.watch)
        tasks.every(1, memory.drop_caches)
        tasks.every(1, PitThreads(machines).step)
        tasks.every(1, snapshot_cache.drop_unused)
        tasks.every(1, collect_garbage)
        tasks.every(0.5, partial(serving.fetcher.fetch_rest, machines.files_in_use))
        tasks.every(1, partial(asyncio.to_thread, objects.cache.trim))
        tasks.every(3, machines.remove_orphan_networks)
        tasks.every(5, responses.tend)
        tasks.every(5, keys.forget_idle)
        tasks.every(5, bases.drop_outdated)
        tasks.every(10, bases.drop_rare)
        tasks.every(30 if settings.store.url else 2, bases.drop_deleted)
        tasks.every(30 if settings.store.url else 2, bases.drop_plain)
        tasks.every(600, builder.expire_cache)
        yield
