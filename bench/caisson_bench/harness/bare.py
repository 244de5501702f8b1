"""The baseline: the VMM alone, restoring a base snapshot up to its agent's first reply.

Its files and network are made before the clock starts. QEMU runs with no jail and no cgroup.
Firecracker keeps its jailer, without which it cannot find the snapshot's drives.
"""

import asyncio
import socket
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from qemu.qmp import QMPClient

from caisson.records import SandboxInfo
from caisson_bench.harness.namespaces import new_namespace
from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.guest_network import (
    GATEWAY_ADDRESS,
    GATEWAY_MAC,
    GUEST_ADDRESS,
    GUEST_MAC,
    PREFIX_LENGTH,
    TAP,
    inside,
)
from caisson_lib.settings import Settings
from caisson_proto.api.v1 import process_pb2
from caisson_proto.api.v1.sandbox_pb2 import Shape
from caisson_proto.guest.v1.agent_pb2 import PingRequest
from caisson_proto.vmm.v1.storage_pb2 import BaseRecord
from caisson_vmm.agent.client import AgentClient
from caisson_vmm.drivers import qemu
from caisson_vmm.drivers.base import Driver
from caisson_vmm.drivers.firecracker.driver import Firecracker
from caisson_vmm.host import layout
from caisson_vmm.host.jail import Jail, fresh_uid
from caisson_vmm.images import Images
from caisson_vmm.machines.boot_source import BootSource

_START = process_pb2.DESCRIPTOR.services_by_name["ProcessService"].methods_by_name["StartProcess"]


class BareVm:
    def __init__(self, jail: Jail, driver: Driver, like: SandboxInfo, settings: Settings) -> None:
        self.jail = jail
        self.agent = AgentClient(jail.socket, settings.vmm.boot_timeout_seconds)
        self._driver = driver
        self._shape = Shape(**vars(like.shape))
        self._emulated = like.emulated
        self._qemu: subprocess.Popen[bytes] | None = None

    @property
    def pid(self) -> int:
        return self._qemu.pid if self._qemu else self.jail.pid

    async def restore(self) -> None:
        if isinstance(self._driver, qemu.Qemu):
            await self._restore_qemu()
        else:
            version = (await self._driver.platform()).version
            await self._driver.restore(self.jail, self._shape, version)
        await self.agent.call(PingRequest())

    async def run(self, argv: list[str], detach: bool = False) -> None:
        """Runs a command with nothing between us and the agent, which must have been refreshed."""
        request = process_pb2.StartProcessRequest(
            command=process_pb2.Command(argv=argv), detach=detach
        )
        async for response in (await self.agent.channel()).stream(_START, request):
            if response.event.exited.code:
                raise RuntimeError(f"{argv[0]} failed in the bare VM.")

    async def destroy(self) -> None:
        self.agent.end(CaissonError(Reason.UNAVAILABLE, "The measurement is over."))
        if self._qemu:
            self._qemu.kill()
            self._qemu.wait()
        await self.jail.destroy()

    async def _restore_qemu(self) -> None:
        ours, theirs = socket.socketpair()
        with (
            ours,
            theirs,
            open(self.jail.folder / layout.STATE, "rb") as state,
            open(self.jail.folder / layout.MEMORY, "rb") as memory,
        ):
            argv = [
                qemu.PROGRAM,
                *qemu.machine_arguments(self._shape, self._emulated),
                *("-chardev", f"socket,id=qmp,fd={theirs.fileno()}", "-mon", "qmp,mode=control"),
                *("-incoming", "defer"),
            ]
            with inside(self.jail.namespace):
                self._qemu = subprocess.Popen(  # noqa: ASYNC220
                    argv,
                    cwd=self.jail.folder,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno(), state.fileno(), memory.fileno()],
                )
            theirs.close()
            await (monitor := QMPClient()).connect(ours)
            try:
                # A SYN sent before it runs can be lost, and its retry would add a second.
                source = f"fd:{state.fileno()}"
                await qemu.load(monitor, self.pid, self._shape, memory.fileno(), source)
            finally:
                await monitor.disconnect()


class Bare:
    """Makes VMs from the base snapshot that a given sandbox came from."""

    def __init__(self, settings: Settings, like: SandboxInfo) -> None:
        self._settings = settings
        self._like = like
        self._shape = Shape(**vars(like.shape))
        self.name = f"bare {like.driver} restore"

    def restore_ms(self, count: int = 1) -> float:
        """Until the last of so many, started at once, has answered."""

        async def restore() -> float:
            async with AsyncExitStack() as stack:
                vms = [await stack.enter_async_context(self.prepared()) for _ in range(count)]
                started = time.perf_counter()
                await asyncio.gather(*(vm.restore() for vm in vms))
                return (time.perf_counter() - started) * 1000

        return asyncio.run(restore())

    @asynccontextmanager
    async def running(self) -> AsyncIterator[BareVm]:
        """One that is ready for commands."""
        async with self.prepared() as vm:
            await vm.restore()
            await vm.agent.refresh("bare")
            yield vm

    @asynccontextmanager
    async def prepared(self) -> AsyncIterator[BareVm]:
        settings = self._settings
        driver: Driver = (
            qemu.Qemu(self._like.emulated)
            if self._like.driver == "qemu"
            else Firecracker(Images(settings.image_cache, settings.vmm))
        )
        await driver.prepare(lambda _: None)
        with (
            new_namespace() as namespace,
            tempfile.TemporaryDirectory(prefix="bench-", dir=settings.home.path) as folder,
        ):
            namespace.ip(
                f"tuntap add dev {TAP} mode tap",
                f"link set dev {TAP} address {GATEWAY_MAC} up",
                f"address add {GATEWAY_ADDRESS}/{PREFIX_LENGTH} dev {TAP}",
                f"neighbour add {GUEST_ADDRESS} lladdr {GUEST_MAC} dev {TAP}",
            )
            self._base().copy_to(Path(folder))
            jail = Jail(Path(folder), fresh_uid(()), [], str(namespace.path))
            vm = BareVm(jail, driver, self._like, settings)
            try:
                yield vm
            finally:
                await vm.destroy()

    def _base(self) -> BootSource:
        for path in (self._settings.home.state("vmm") / "bases").glob(f"*/{layout.RECORD}"):
            record = BaseRecord.FromString(path.read_bytes())
            if record.template == self._like.template and record.spec.shape == self._shape:
                return BootSource(path.parent, record.spec)
        raise RuntimeError("The sandboxes run on another worker. Run `caisson bench` there.")
