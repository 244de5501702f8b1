"""Puts the vmm together."""

import asyncio
import logging
import shutil
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from caisson_lib.dial import dial
from caisson_lib.serve import serve
from caisson_lib.settings import Settings, SettingsError
from caisson_lib.tasks import Tasks
from caisson_proto.api.v1 import code_pb2, file_pb2, process_pb2, tunnel_pb2
from caisson_proto.netgw.v1.network_pb2_grpc import NetworkServiceStub
from caisson_proto.scheduler.v1.fleet_pb2_grpc import FleetServiceStub
from caisson_proto.vmm.v1 import builder_pb2, machine_pb2
from caisson_vmm.bases import Bases
from caisson_vmm.builds.means import Means
from caisson_vmm.builds.servicer import BuilderServicer
from caisson_vmm.disk_guard import DiskGuard
from caisson_vmm.drivers.choice import Choice, choose_driver
from caisson_vmm.drivers.driver import Driver
from caisson_vmm.drivers.firecracker import Firecracker
from caisson_vmm.drivers.qemu import Qemu
from caisson_vmm.heartbeat import send_heartbeats
from caisson_vmm.images import Images
from caisson_vmm.machine import STARTING
from caisson_vmm.machines import Machines
from caisson_vmm.origin import Origin
from caisson_vmm.relay import Relay
from caisson_vmm.servicer import MachineServicer
from caisson_vmm.snapshots import Snapshots
from caisson_vmm.starter import Starter
from caisson_vmm.store.collector import Collector
from caisson_vmm.store.objects import Objects
from caisson_vmm.unpacked import Unpacked

log = logging.getLogger(__name__)

# Enough that long snapshots never leave a create waiting for a thread.
_THREADS = 128


def make_driver(choice: Choice, images: Images) -> Driver:
    return Firecracker(images) if choice.driver == "firecracker" else Qemu(choice.emulated)


def _emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


@asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[None]:
    try:
        choice = choose_driver(settings.vmm)
    except SettingsError as error:
        raise SystemExit(str(error)) from None
    log.info("driver chosen", extra=vars(choice))
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    home = settings.home
    images = Images(settings.image_cache, settings.vmm)
    driver = make_driver(choice, images)
    objects = Objects(home.path / "store", settings.vmm.keep_free_bytes)
    scratch = _emptied(home.state("vmm") / "unpacked")

    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        networks = NetworkServiceStub(await enter(dial(home.socket("netgw"), "netgw")))
        fleet = FleetServiceStub(await enter(dial(home.socket("scheduler"), "scheduler")))
        tasks = Tasks()
        machines = Machines(settings, driver, networks, tasks)
        stack.callback(machines.release)
        await enter(tasks)
        bases = Bases(settings, images, driver, machines, networks, tasks, objects)
        await machines.adopt()
        bases.load()

        def image_holders() -> list[Origin]:
            started = (m for m in machines if m.state != STARTING)
            return [*bases, *(Origin(m.folder, m.record.blueprint) for m in started)]

        def images_in_use() -> set[str]:
            return {i for holder in image_holders() for i in holder.blueprint.images.values()}

        unpacked = Unpacked(scratch, objects, image_holders)
        collector = Collector(objects, images_in_use)
        starter = Starter(driver, machines, bases, unpacked, objects)
        servicer = MachineServicer(
            machines, bases, starter, Snapshots(objects, scratch), objects, collector, tasks
        )
        builder = BuilderServicer(
            Means(settings, images, objects, machines, networks, scratch), collector
        )
        relayed = [
            process_pb2.DESCRIPTOR.services_by_name["ProcessService"],
            file_pb2.DESCRIPTOR.services_by_name["FileService"],
            tunnel_pb2.DESCRIPTOR.services_by_name["TunnelService"],
            code_pb2.DESCRIPTOR.services_by_name["CodeService"],
        ]
        servicers = {
            machine_pb2.DESCRIPTOR.services_by_name["MachineService"]: servicer,
            builder_pb2.DESCRIPTOR.services_by_name["BuilderService"]: builder,
            **{service: Relay(service, machines) for service in relayed},
        }
        await enter(serve(home.socket("vmm"), servicers))
        tasks.spawn(send_heartbeats(fleet, settings, choice, bases))
        tasks.every(1, machines.check_guests)
        tasks.every(0.5, DiskGuard(machines, scratch, settings.vmm.disk_reserve_mib).step)
        tasks.every(1, unpacked.drop_unused)
        tasks.every(1, collector.step)
        tasks.every(3, machines.remove_stray_networks)
        tasks.every(5, bases.drop_outdated)
        tasks.every(2, bases.drop_deleted)
        tasks.every(600, builder.expire_cache)
        yield
